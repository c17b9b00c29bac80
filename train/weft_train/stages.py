"""From prompts to checkpoints: the answers, then DFlash, and from that Weaver and DFlash2."""

import random
from argparse import Namespace
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from .acceptance import tokens_per_pass
from .answers import Blocks, Candidates, draw_blocks, endless, write_answers
from .dflash import DFlash, dflash_config, dflash_loss
from .dflash2 import DFlash2, dflash2_config, dflash2_loss
from .fit import choose_device, fit
from .layers import read_checkpoint, write_checkpoint
from .prompts import Conversation
from .report import Refusal, say
from .start import start_linear
from .target import Target
from .weaver import Weaver, weaver_config, weaver_loss
from .writer import Text

DFLASH_SHARE, WEAVER_SHARE = 0.5, 0.25  # of the time; DFlash2 has the rest
MOST_HELD_OUT = 32


def prepare_texts(options: Namespace, target: Target, prompts: list[Conversation]) -> tuple[list[Text], list[Text]]:
    """Those to train on, and those held out."""
    encoded = [p for p in target.encode(prompts, options.raw, options.no_think) if len(p) <= options.prompt_tokens]
    if len(encoded) < 2:
        raise Refusal(f"under 2 prompts fit in {options.prompt_tokens} tokens; raise --prompt-tokens")
    if len(encoded) < len(prompts):
        say(f"left out {len(prompts) - len(encoded)} prompts of over {options.prompt_tokens} tokens")
    random.Random(options.seed).shuffle(encoded)
    n_held_out = max(1, min(MOST_HELD_OUT, len(encoded) // 20))
    say(f"{len(encoded)} prompts, {n_held_out} of them held out, on {target.device}")
    texts = write_answers(options, target, encoded, n_held_out)
    training = [text for text in texts[n_held_out:] if len(text.tokens) > text.n_prompt + 1]
    if not training:
        raise Refusal("the target ends every answer at once; check the prompts, and whether it needs --raw")
    return training, texts[:n_held_out]


def read_dflash(folder: Path, target: Target) -> DFlash:
    config, tensors = read_checkpoint(folder)
    try:
        taps = config["dflash_config"]["target_layer_ids"]
        plain = set(config["layer_types"]) == {"full_attention"} and "rope_theta" in config
        dflash = DFlash(config)
        dflash.load_state_dict(tensors)
    except (KeyError, RuntimeError):
        plain = False
    if not plain or (config["vocab_size"], config["hidden_size"]) != target.embedding.shape or taps != target.taps:
        raise Refusal(f"{folder} is not a DFlash that weft-train made for this target; leave out --dflash")
    return dflash.to(target.device).requires_grad_(False)


def train_all(options: Namespace, target: Target, prompts: list[Conversation]) -> dict[str, float]:
    given = read_dflash(options.dflash, target) if options.dflash else None
    block = given.config["block_size"] if given else options.block
    training, held_out = prepare_texts(options, target, prompts)
    rate = options.learning_rate or 0.04 / target.config.hidden_size**0.5
    at_once = options.batch * options.anchors
    texts, candidates = endless(training), Candidates(training, len(target.head), options.candidates)

    def next_blocks() -> Blocks:
        # weft runs a shorter block when it wants a shallow tree.
        size = block if random.random() < 0.7 else random.randint(2, block)
        return draw_blocks(list(islice(texts, options.batch)), options.anchors, size, candidates, target.device)

    def train(name: str, model: DFlash | Weaver, next_loss: Callable[[], Tensor], share: float) -> None:
        say(f"{name}: {sum(p.numel() for p in model.parameters() if p.requires_grad):,} parameters")
        fit(model.to(target.device), next_loss, 60 * options.minutes * share, rate, options.out / "work" / f"{name}.pt")
        if isinstance(model, DFlash):
            model.fold_scale()
        write_checkpoint(options.out / name, model.config, model.state_dict())
        model.requires_grad_(False).load_state_dict(read_checkpoint(options.out / name)[1])  # as rounded

    def measure(name: str, dflash: DFlash, weaver: Weaver | None = None) -> float:
        figure = round(tokens_per_pass(target, dflash, weaver, held_out, at_once), 3)
        say(f"{name}: {figure:.2f} tokens per pass on the held-out prompts, as a greedy chain")
        return figure

    def train_dflash2(dflash: DFlash, share: float) -> float:
        second = DFlash2(dflash2_config(dflash.config, options.top_k)).to(target.device)
        second.start_from(dflash, target, frozen=share < 1)  # a short run would only unsettle them
        train("dflash2", second, lambda: dflash2_loss(second, target, next_blocks()), share)
        return measure("dflash2", second)

    if given:
        return {"dflash": measure("dflash", given), "dflash2": train_dflash2(given, 1)}
    dflash = DFlash(dflash_config(target, options.layers, block)).to(target.device)
    sample = [target.read(text.tokens[None].long().to(target.device))[0] for text in training[:4]]
    dflash.level_taps(target.split(torch.cat(sample))[0])
    lone_layer = options.layers == 1 and dflash.config["num_attention_heads"] > 1
    if lone_layer and not (options.out / "work" / "dflash.pt").exists():
        start_linear(dflash, target, training)
    train("dflash", dflash, lambda: dflash_loss(dflash, target, next_blocks()), DFLASH_SHARE)
    alone = measure("dflash", dflash)
    weaver = Weaver(weaver_config(dflash.config))
    train("weaver", weaver, lambda: weaver_loss(weaver, dflash, target, next_blocks()), WEAVER_SHARE)
    woven = measure("weaver", dflash, weaver)
    return {"dflash": alone, "weaver": woven, "dflash2": train_dflash2(dflash, 1 - DFLASH_SHARE - WEAVER_SHARE)}


def train_drafters(options: Namespace, folder: Path, prompts: list[Conversation]) -> dict[str, float]:
    """Returns each drafter's tokens per pass."""
    try:
        return train_all(options, Target(folder, choose_device(options.device)), prompts)
    except torch.OutOfMemoryError:
        raise Refusal("out of memory; resume with a lower --answer-batch, --batch or --anchors") from None
