"""Holds tiny_deepseek.py to llama.cpp's converter, and records llama.cpp's logits, MTP drafts and prompts.

Needs the same variables as gguf_files.py.
"""

import json
import logging
import sys
import tempfile
import zlib
from pathlib import Path
from unittest import mock

import gguf_files  # first, since it finds the others
import mtp_logits
import numpy as np

# isort: split
import convert_hf_to_gguf
import gguf
import tiny_deepseek
import tiny_drafters
import tiny_gguf
import tiny_models
from conversion.base import TextModel
from template_cases import DEEPSEEK_CONVERSATIONS
from text_driver import record
from transformers.utils.chat_template_utils import _compile_jinja_template

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"


def compare_with_converter(scratch, keys, tensors, *options):
    folder, file = tiny_models.write_model(scratch / "source", "deepseek4-fp4"), scratch / "theirs.gguf"
    with (
        mock.patch.object(sys, "argv", ["convert", str(folder), "--outtype", "f32", "--outfile", str(file), *options]),
        mock.patch.object(TextModel, "get_vocab_base_pre", return_value="gpt-2"),
    ):
        convert_hf_to_gguf.main()
    ours, theirs = gguf.GGUFReader(tiny_gguf.write(scratch / "ours.gguf", keys, tensors)), gguf.GGUFReader(file)
    found = [{k: v.contents() for k, v in each.fields.items() if k.startswith("deepseek4.")} for each in (ours, theirs)]
    assert found[0] == found[1], [(k, *(each.get(k) for each in found)) for k in found[0] | found[1]]
    assert {tensor.name for tensor in theirs.tensors} == tensors.keys()
    values = {tensor.name: tensor.data for tensor in ours.tensors}
    for tensor in theirs.tensors:
        kind, expected = tensor.tensor_type, values[tensor.name]
        allowed = np.abs(expected).max() / 200 if kind == gguf.GGMLQuantizationType.Q8_0 else 0
        read = tensor.data if expected.dtype == np.int32 else gguf.dequantize(tensor.data, kind)
        np.testing.assert_allclose(read, expected, rtol=0, atol=allowed, err_msg=tensor.name)


def record_prompts():
    """From llama.cpp's port of DeepSeek's encoding_dsv4.py."""
    source = (gguf_files.SOURCE / "models" / "templates" / "deepseek-ai-DeepSeek-V4.jinja").read_text("utf-8")
    environment = _compile_jinja_template("").environment
    environment.filters["from_json"] = json.loads
    template = environment.from_string(source, {"bos_token": "<\uff5cbegin\u2581of\u2581sentence\uff5c>"})
    prompts = (template.render(each).encode() for each in DEEPSEEK_CONVERSATIONS)
    record("deepseek", {"prompts": [zlib.crc32(prompt) for prompt in prompts]})


def main(scratch):
    logging.disable(logging.WARNING)
    record_prompts()
    compare_with_converter(scratch, *tiny_deepseek.main_file("floats", "deepseek4-fp4"))
    compare_with_converter(scratch, *tiny_deepseek.llama_cpp_head("deepseek4-fp4"), "--mtp")
    recorded, ids = {}, np.load(FIXTURES / "logits" / "deepseek4.npz")["ids"].tolist()
    all_keys, floats = tiny_deepseek.main_file("floats")
    for mix in tiny_deepseek.MIXES:
        keys, tensors = tiny_deepseek.main_file(mix)
        recorded[f"{mix}/fingerprint"] = tiny_gguf.fingerprint([tiny_gguf.pack(keys, tensors)])
        exact = {name: t if t.type == tiny_deepseek.I32 else gguf_files.as_f32(t) for name, t in tensors.items()}
        logits = gguf_files.llama_logits(tiny_gguf.write(scratch / "f32.gguf", all_keys, exact), ids, 1000)
        recorded[f"{mix}/logits"] = tiny_gguf.sample(logits).astype(np.float16)
    np.savez_compressed(FIXTURES / "deepseek_files.npz", **recorded)

    target = tiny_gguf.write(scratch / "target.gguf", all_keys, floats)
    head = tiny_gguf.write(scratch / "head.gguf", *tiny_deepseek.llama_cpp_head())
    tiny_drafters.record("mtp-deepseek4", mtp_logits.drafts("deepseek4", target, head))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
