"""DFlash2 is DFlash with short convolutions along the block, and a selector that scores each token given the one before
it. Names are the checkpoint's."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .answers import Blocks
from .dflash import DFlash, Draft, Layer, depth_weighted, target_logits
from .layers import Config, Rope, linear
from .target import Target

MARGINAL_SHARE = 0.3  # of the loss; the selector sees only the tokens that the plain logits put forward


def dflash2_config(dflash: Config, top_k: int) -> Config:
    rank = min(256, dflash["hidden_size"] * 2 // 3)
    own = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": rank, "selector_top_k": top_k}
    return dflash | {"architectures": ["DFlash2DraftModel"], "dflash_config": dflash["dflash_config"] | own}


class Convolution(nn.Module):
    """Filters a sublayer's input and its output. It starts as no filter at all."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width, own = config["hidden_size"], config["dflash_config"]
        self.taps, self.group = own["conv_kernel_size"], own["conv_group_size"]
        self.base_kernel = nn.Parameter(torch.zeros(2, self.taps, width))
        self.base_kernel.data[:, 0] = 1
        self.kernel_projection = linear(width, 2 * self.taps * width // self.group)
        nn.init.zeros_(self.kernel_projection.weight)

    def forward(self, side: int, values: Tensor, changes: Tensor, size: int) -> Tensor:
        """`values` are [texts, anchors * size, width], and `changes` the kernel projection of the normed input."""
        blocks = values.reshape(-1, size, values.shape[-1] // self.group, self.group)
        base = self.base_kernel[side].unflatten(-1, (-1, self.group))
        own = changes.reshape(len(blocks), size, 2, self.taps, -1, 1)[:, :, side]
        out = blocks * (base[0] + own[:, :, 0])
        for tap in range(1, min(self.taps, size)):
            out = out + functional.pad(blocks[:, :-tap] * (base[tap] + own[:, tap:, tap]), (0, 0, 0, 0, tap, 0))
        return out.reshape(values.shape)


class FilteredLayer(Layer):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.attention_conv, self.mlp_conv = Convolution(config), Convolution(config)

    def forward(self, x: Tensor, size: int, context: Tensor, ropes: tuple[Rope, Rope], visible: Tensor) -> Tensor:
        normed = self.input_layernorm(x)
        changes = self.attention_conv.kernel_projection(normed)
        normed = self.attention_conv(0, normed, changes, size)
        attended = self.self_attn(normed, torch.cat([context, normed], 1), ropes, visible)
        x = x + self.attention_conv(1, attended, changes, size)
        normed = self.post_attention_layernorm(x)
        changes = self.mlp_conv.kernel_projection(normed)
        return x + self.mlp_conv(1, self.mlp(self.mlp_conv(0, normed, changes, size)), changes, size)


class Selector(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        shape = config["vocab_size"], config["dflash_config"]["selector_rank"]
        self.predecessor_codebook = nn.Parameter(torch.zeros(shape))
        self.successor_codebook = nn.Parameter(torch.zeros(shape))
        self.hidden_projection = linear(config["hidden_size"], shape[1])


def principal_parts(table: Tensor, count: int) -> Tensor:
    """The rows' largest principal components, each of unit size."""
    centred = table.float() - table.float().mean(0)
    sizes, directions = torch.linalg.eigh(centred.T.cov())
    parts: Tensor = centred @ directions[:, -count:] / sizes[-count:].sqrt()
    return parts


class DFlash2(DFlash):
    layer_kind = FilteredLayer

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.candidate_selector = Selector(config)

    def start_from(self, dflash: DFlash, target: Target, frozen: bool) -> None:
        """Takes a trained DFlash's weights, which stay as they are if `frozen`. Like tokens start with like codes."""
        inherited = dflash.state_dict()
        self.load_state_dict(inherited, strict=False)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(not frozen or name not in inherited)
        selector = self.candidate_selector
        rank = selector.successor_codebook.shape[1]
        mixing = torch.linalg.qr(torch.randn(rank, rank, device=target.device)).Q
        selector.predecessor_codebook.data.copy_(0.3 * principal_parts(target.embedding, rank) @ mixing)
        selector.successor_codebook.data.copy_(0.1 * principal_parts(target.head, rank))

    def scores(self, blocks: Blocks, draft: Draft) -> Tensor:
        """The logits of every candidate, given the true token before it."""
        selector = self.candidate_selector
        before = functional.embedding(blocks.take(blocks.tokens)[..., :-1], selector.predecessor_codebook)
        after = selector.successor_codebook
        pairs = (before * selector.hidden_projection(draft.states)) @ (
            after if blocks.candidates is None else after[blocks.candidates]
        ).T
        return draft.logits + pairs

    def pool_scores(self, blocks: Blocks, draft: Draft) -> tuple[Tensor, Tensor]:
        """Each depth's pool and its scores, both [texts, anchors, size - 1, pool]."""
        pool = draft.logits.topk(self.config["dflash_config"]["selector_top_k"], sorted=False).indices
        return pool, self.scores(blocks, draft).float().gather(-1, pool)


def dflash2_loss(dflash: DFlash2, target: Target, blocks: Blocks) -> Tensor:
    draft = dflash(target, blocks)
    wanted = target_logits(blocks, draft).softmax(-1).flatten(0, 2)
    paired, alone = (
        functional.cross_entropy(logits.flatten(0, 2), wanted, reduction="none")
        for logits in (dflash.scores(blocks, draft), draft.logits)
    )
    return depth_weighted(blocks, torch.lerp(paired, alone, MARGINAL_SHARE).view(blocks.known.shape))
