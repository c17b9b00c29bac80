"""The frozen model that the drafters learn to guess for. transformers runs it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from jinja2 import TemplateError
from safetensors import SafetensorError
from torch import Tensor

from .prompts import Conversation
from .report import Refusal


@dataclass
class Reading:
    """What the target made of some texts."""

    taps: Tensor  # [texts, positions, taps * width]
    final: Tensor  # [texts, positions, width], after the last norm


class Target:
    def __init__(self, folder: Path, device: torch.device) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        try:
            # This class takes tokenizer.json as it stands, as weft does.
            self.tokenizer: Any = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                folder, dtype=dtype, output_loading_info=True
            )
        except (ValueError, RuntimeError, SafetensorError) as error:
            raise Refusal(f"cannot load {folder}: {str(error).splitlines()[0]}") from None
        model, findings = loaded
        if findings["missing_keys"]:
            raise Refusal(f"{folder} lacks the tensor {min(findings['missing_keys'])}; name a complete model")
        self.model = model.to(device).eval().requires_grad_(False)
        self.config, self.device = model.config, device
        self.embedding: Tensor = model.get_input_embeddings().weight
        self.head: Tensor = model.get_output_embeddings().weight
        listed = model.generation_config.eos_token_id
        ends = {*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id}
        self.end_tokens: list[int] = sorted(ends - {None})
        model.generation_config = transformers.GenerationConfig()  # without the model's penalties and filters

    def encode(self, prompts: list[Conversation], raw: bool, no_think: bool) -> list[list[int]]:
        if raw:
            return self.tokenizer(["".join(message["content"] for message in p) for p in prompts])["input_ids"]
        if not self.tokenizer.chat_template:
            raise Refusal("the target has no chat template; use --raw")
        thinking = {"enable_thinking": False} if no_think else {}
        try:
            return self.tokenizer.apply_chat_template(prompts, add_generation_prompt=True, **thinking)["input_ids"]
        except TemplateError as error:
            raise Refusal(f"the target's chat template rejects a prompt: {error}") from None

    def answer(self, prompts: list[list[int]], sampled: list[bool], most: int) -> list[list[int]]:
        """Each answer is greedy, or sampled at temperature 1. It includes its end token."""
        width = max(map(len, prompts))
        padded = torch.tensor([[-1] * (width - len(p)) + p for p in prompts], device=self.device)
        noisy = torch.tensor(sampled, device=self.device)[:, None]

        def add_noise(_tokens: Tensor, logits: Tensor) -> Tensor:
            return logits - noisy * torch.empty_like(logits).exponential_().clamp(min=1e-20).log()

        texts = self.model.generate(
            padded.clamp(min=0),
            attention_mask=(padded >= 0).long(),
            max_new_tokens=most,
            do_sample=False,
            logits_processor=[add_noise],
            eos_token_id=self.end_tokens or None,
            pad_token_id=0,
        )
        answers = texts[:, width:].tolist()
        return [a[: min((a.index(end) + 1 for end in self.end_tokens if end in a), default=most)] for a in answers]

    def read(self, tokens: Tensor, layers: list[int]) -> Reading:
        taps: list[Tensor] = []
        body = self.model.get_decoder()
        hooks = [body.layers[i].register_forward_hook(lambda _layer, _in, out: taps.append(out)) for i in layers]
        try:
            final = body(tokens, use_cache=False).last_hidden_state
        finally:
            for hook in hooks:
                hook.remove()
        return Reading(torch.cat(taps, -1), final)
