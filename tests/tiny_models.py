"""Tiny random models in the layout that publishers use, the same bit for bit on every machine.

To add a model, add a row to MODELS and run `make references`. To add a family, also write a function that yields its
tensors and name it in FAMILIES. `python3 tests/tiny_models.py FOLDER [NAME ...]` writes models to look at.
"""

import hashlib
import json
import math
import string
import struct
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

# ---- Random numbers. numpy's own streams may change between its releases, so this is SplitMix64. ----


def random_bits(label, count):
    x = (np.arange(1, count + 1, dtype=np.uint64) + np.uint64(zlib.crc32(label.encode()) << 32)) * np.uint64(
        0x9E3779B97F4A7C15
    )
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def random_integers(label, count, limit):
    return (random_bits(label, count) % np.uint64(limit)).astype(np.int64)


def random_bell(label, shape):
    """Mean 0 and deviation 1. A sum of four uniform numbers needs no libm, whose last bits vary."""
    parts = random_bits(label, math.prod(shape)).astype("<u8").view("<u2").astype(np.int32)
    total = parts[0::4] + parts[1::4] + parts[2::4] + parts[3::4]
    return ((total - 2 * 65535) * (math.sqrt(3) / 65536)).reshape(shape)


# ---- Families. Default initialisation hides bugs, so every tensor here moves the logits, whose deviation is 1. ----


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple
    deviation: float
    mean: float = 0.0
    same_as: str = ""


def linear(name, outputs, inputs, bias=False):
    yield Tensor(f"{name}.weight", (outputs, inputs), 1 / math.sqrt(inputs))
    if bias:
        yield Tensor(f"{name}.bias", (outputs,), 0.3)


def norm(name, width):
    return Tensor(f"{name}.weight", (width,), 0.3, mean=1.0)


def attention(name, config, norm_heads):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    kv_heads, width = config.get("num_key_value_heads", heads), config.get("head_dim", hidden // heads)
    bias = config.get("attention_bias", False)
    yield from linear(f"{name}.q_proj", heads * width, hidden, bias)
    yield from linear(f"{name}.k_proj", kv_heads * width, hidden, bias)
    yield from linear(f"{name}.v_proj", kv_heads * width, hidden, bias)
    yield from linear(f"{name}.o_proj", hidden, heads * width, bias)
    if norm_heads:
        yield norm(f"{name}.q_norm", width)
        yield norm(f"{name}.k_norm", width)


def feed_forward(name, hidden, width, bias=False):
    yield from linear(f"{name}.gate_proj", width, hidden, bias)
    yield from linear(f"{name}.up_proj", width, hidden, bias)
    yield from linear(f"{name}.down_proj", hidden, width, bias)


def embedding_and_head(model):
    shape = (model.config["vocab_size"], model.config["hidden_size"])
    tied = model.config.get("tie_word_embeddings", False)
    embedding = Tensor("model.embed_tokens.weight", shape, 1 / math.sqrt(shape[1]) if tied else 1.0)
    yield embedding
    if not tied or model.stores_tied_head:
        yield Tensor("lm_head.weight", shape, 1 / math.sqrt(shape[1]), same_as=embedding.name if tied else "")


def dense_decoder(model, norm_heads=False):
    config, hidden = model.config, model.config["hidden_size"]
    yield from embedding_and_head(model)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield norm(f"{layer}.input_layernorm", hidden)
        yield from attention(f"{layer}.self_attn", config, norm_heads)
        yield norm(f"{layer}.post_attention_layernorm", hidden)
        yield from feed_forward(f"{layer}.mlp", hidden, config["intermediate_size"], config.get("mlp_bias", False))
    yield norm("model.norm", hidden)


FAMILIES = {
    "llama": dense_decoder,
    "qwen3": lambda model: dense_decoder(model, norm_heads=True),
}

# ---- Models ----


@dataclass(frozen=True)
class Model:
    config: dict
    dtype: str = "BF16"
    shards: int = 1
    stores_tied_head: bool = False


def decoder_config(family, hidden, ffn, layers, heads, **more):
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "hidden_act": "silu",
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "vocab_size": 1000,
        "max_position_embeddings": 1024,
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | more


# fmt: off
MODELS = {
    "llama": Model(decoder_config(  # as SmolLM2
        "Llama", 192, 320, 2, 3, num_key_value_heads=1, rms_norm_eps=1e-5, tie_word_embeddings=True,
        attention_bias=False, mlp_bias=False, rope_theta=100000, rope_scaling=None, torch_dtype="bfloat16",
    )),
    "llama-defaults": Model(decoder_config("Llama", 128, 192, 2, 4), dtype="F32"),  # says as little as a config can
    "llama3": Model(decoder_config(
        "Llama", 768, 512, 3, 12, num_key_value_heads=4, head_dim=64, rms_norm_eps=1e-5, tie_word_embeddings=False,
        eos_token_id=[0, 2], rope_theta=500000.0, torch_dtype="bfloat16",
        rope_scaling={"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
                      "original_max_position_embeddings": 128},
    ), shards=3),
    "llama-biases-linear": Model(decoder_config(
        "Llama", 128, 256, 2, 4, num_key_value_heads=2, head_dim=64, rms_norm_eps=0.01, attention_bias=True,
        mlp_bias=True, rope_theta=20000.0, rope_scaling={"type": "linear", "factor": 4.0}, torch_dtype="float16",
    ), dtype="F16"),
    "llama-odd-widths": Model(decoder_config(
        "Llama", 200, 333, 2, 5, num_key_value_heads=1, head_dim=48, vocab_size=1003, dtype="float16",
        rope_parameters={"rope_type": "default", "rope_theta": 50000.0},
    ), dtype="F16", shards=2),
    "qwen3": Model(decoder_config(  # as Qwen3-0.6B
        "Qwen3", 128, 384, 2, 4, num_key_value_heads=2, head_dim=128, rms_norm_eps=1e-6, tie_word_embeddings=True,
        attention_bias=False, rope_theta=1000000, rope_scaling=None, sliding_window=None, use_sliding_window=False,
        max_window_layers=2, torch_dtype="bfloat16",
    ), stores_tied_head=True),
    "qwen3-yarn": Model(decoder_config(
        "Qwen3", 256, 512, 3, 6, num_key_value_heads=2, head_dim=128, rms_norm_eps=1e-6, tie_word_embeddings=True,
        rope_theta=1000000, torch_dtype="bfloat16",
        rope_scaling={"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256},
    )),
    "qwen3-yarn-options": Model(decoder_config(
        "Qwen3", 128, 192, 2, 8, num_key_value_heads=1, head_dim=32, tie_word_embeddings=False, attention_bias=True,
        layer_types=["full_attention"] * 2, dtype="float32",
        rope_parameters={"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "attention_factor": 1.3,
                         "original_max_position_embeddings": 256, "beta_fast": 16, "beta_slow": 2, "truncate": False},
    ), dtype="F32", shards=2),
}
# fmt: on

# ---- Files ----


def encode(values, dtype):
    single = values.astype("<f4")
    if dtype == "BF16":
        bits = single.view("<u4")
        return ((bits + np.uint32(0x7FFF) + ((bits >> np.uint32(16)) & np.uint32(1))) >> np.uint32(16)).astype("<u2")
    return single.astype({"F32": "<f4", "F16": "<f2"}[dtype])


def write_safetensors(file, arrays, dtype):
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, array in arrays.items():
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [offset, offset + array.nbytes]}
        offset += array.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write_bytes(b"".join([struct.pack("<Q", len(text)), text, *(array.tobytes() for array in arrays.values())]))


def write_json(file, value):
    file.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def write_weights(folder, name, model):
    arrays = {}
    for tensor in FAMILIES[model.config["model_type"]](model):
        values = random_bell(f"{name}/{tensor.same_as or tensor.name}", tensor.shape)
        arrays[tensor.name] = encode(values * tensor.deviation + tensor.mean, model.dtype)
    if model.shards == 1:
        write_safetensors(folder / "model.safetensors", dict(sorted(arrays.items())), model.dtype)
        return
    # Dealt out in turn, so that every layer spans the shards.
    shards = [f"model-{index + 1:05}-of-{model.shards:05}.safetensors" for index in range(model.shards)]
    shard_of = {tensor: shards[index % model.shards] for index, tensor in enumerate(sorted(arrays))}
    for shard in shards:
        write_safetensors(folder / shard, {t: arrays[t] for t in shard_of if shard_of[t] == shard}, model.dtype)
    index = {"metadata": {"total_size": sum(array.nbytes for array in arrays.values())}, "weight_map": shard_of}
    write_json(folder / "model.safetensors.index.json", index)


CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tokenizer(folder):
    """Byte-level BPE over pairs of letters. As in real models, the output head has more rows than there are tokens."""
    markers = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [chr(code) for code in [*printable, *range(256, 512 - len(printable))]]
    merges = [(first, second) for first in "\u0120" + string.ascii_lowercase for second in string.ascii_lowercase]
    tokens = markers + alphabet + [first + second for first, second in merges]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": marker} | flags for index, marker in enumerate(markers)],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": [f"{first} {second}" for first, second in merges],
        },
    }
    write_json(folder / "tokenizer.json", tokenizer)
    settings = {"bos_token": markers[1], "eos_token": markers[2], "chat_template": CHAT_TEMPLATE}
    write_json(folder / "tokenizer_config.json", settings)


def write_model(folder, name, model=None):
    """Writes MODELS[name], or `model` seeded by `name`, into `folder`, and returns that."""
    model = model or MODELS[name]
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", model.config)
    write_weights(folder, name, model)
    write_tokenizer(folder)
    return folder


def fingerprint(folder):
    """Ties a recorded reference to the config and weights that it came from."""
    digest = hashlib.sha256()
    for file in [folder / "config.json", *sorted(folder.glob("*.safetensors"))]:
        digest.update(file.read_bytes())
    return digest.hexdigest()


if __name__ == "__main__":
    for wanted in sys.argv[2:] or MODELS:
        print(write_model(Path(sys.argv[1]) / wanted, wanted))
