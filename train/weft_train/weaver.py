"""Weaver corrects DFlash's logits for the tokens on a path. This is its second generation, with RoPE and SwiGLU."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .answers import Blocks
from .dflash import DFlash, Draft, target_logits
from .layers import Config, Norm, Rope, attend, head_width, linear
from .target import Target


def weaver_config(dflash: Config) -> Config:
    hidden = dflash["hidden_size"]
    n_heads = max(1, min(hidden, 2048) // head_width(hidden))
    width = n_heads * head_width(hidden)
    return {
        "d_model": hidden,
        "d_embed": hidden,
        "d_rank": width,
        "num_layers": 1,
        "num_heads": n_heads,
        "mlp_dim": min(2 * width, 2048),
        "K": dflash["block_size"] - 1,
        "candidate_pool_size": min(512, dflash["vocab_size"]),
        "activation": "swiglu",
        "rope_base": 10000,
    }


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, inner, self.n_heads = config["d_rank"], config["mlp_dim"], config["num_heads"]
        self.norm_attn, self.norm_mlp = Norm(width, bias=True), Norm(width, bias=True)
        self.qkv_proj, self.o_proj = linear(width, 3 * width), linear(width, width)
        self.gate_up_proj, self.down_proj = linear(width, 2 * inner, bias=True), linear(inner, width, bias=True)

    def forward(self, x: Tensor, rope: Rope) -> Tensor:
        q, k, v = self.qkv_proj(self.norm_attn(x)).unflatten(-1, (3, self.n_heads, -1)).unbind(-3)
        x = x + self.o_proj(attend(rope(q), rope(k), v))
        gate, up = self.gate_up_proj(self.norm_mlp(x)).chunk(2, -1)
        return x + self.down_proj(functional.silu(gate) * up)


class Weaver(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, hidden, width = config, config["d_model"], config["d_rank"]
        self.embed_norm, self.token_in = Norm(hidden, bias=True), linear(hidden, width, bias=True)
        self.output_norm, self.proposal_in = Norm(hidden, bias=True), linear(hidden, width, bias=True)
        self.blocks = nn.ModuleList(Layer(config) for _ in range(config["num_layers"]))
        self.out_norm, self.lm_head_query_in = Norm(width, bias=True), linear(width, hidden)
        nn.init.zeros_(self.lm_head_query_in.weight)  # so that it starts as plain DFlash

    def forward(self, target: Target, blocks: Blocks, draft: Draft) -> tuple[Tensor, Tensor]:
        """Follows the true tokens. Returns each depth's pool and its scores, both [texts, anchors, size - 1, pool]."""
        prefix = torch.cat([blocks.take(draft.final, -1)[:, :, :1].float(), draft.states], 2)
        nodes = target.embedding[blocks.take(blocks.tokens)[..., :-1]]
        x = torch.cat([self.proposal_in(self.output_norm(prefix)), self.token_in(self.embed_norm(nodes))], 2)
        rows = torch.arange(blocks.size, device=x.device)
        # A node shares its position with the row that it corrects.
        rope = Rope(torch.cat([rows, rows[1:]]), x.shape[-1] // self.config["num_heads"], self.config["rope_base"])
        x = x.flatten(0, 1).float()
        for layer in self.blocks:
            x = layer(x, rope)
        queries = self.lm_head_query_in(self.out_norm(x[:, blocks.size :])).unflatten(0, blocks.anchors.shape)
        logits, pool = draft.logits.topk(self.config["candidate_pool_size"], sorted=False)
        return pool, logits.float() + (queries @ draft.head.T).gather(-1, pool)


def weaver_loss(weaver: Weaver, dflash: DFlash, target: Target, blocks: Blocks) -> Tensor:
    """Moves from KL divergence to total variation, which is the rate of rejection, as the two draw close."""
    draft = dflash(target, blocks)
    pool, scores = weaver(target, blocks, draft)
    log_p, log_q = target_logits(blocks, draft).gather(-1, pool).log_softmax(-1), scores.log_softmax(-1)
    p, q = log_p.exp(), log_q.exp()
    variation = (p - q).abs().sum(-1) / 2
    mix = torch.exp(-2 * (1 - variation.detach()))
    best = log_q.gather(-1, p.argmax(-1, keepdim=True))[..., 0]
    losses = mix * (p * (log_p - log_q)).sum(-1) + (1 - mix) * variation - 0.1 * best

    # Each depth counts by the chance that speculative sampling reaches it.
    chosen = (pool if blocks.candidates is None else blocks.candidates[pool]) == blocks.take(blocks.tokens)[
        ..., 1:, None
    ]
    accepted = (chosen * (log_q.detach() - log_p).clamp(max=0).exp()).sum(-1)
    weights = blocks.known * functional.pad(accepted[..., :-1], (1, 0), value=1).cumprod(-1)
    return (weights * losses).sum() / weights.sum().clamp(min=1)
