"""Logits on the stored weights, against those that references/logits.py recorded from transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny_models
from logit_summary import distance

REFERENCES = Path(__file__).parent / "fixtures" / "logits"

# Both are shares of the largest logit. The first is for transformers with its cache rounded to f16, as weft's is.
# That rounding alone moves transformers' logits by 1.7e-4 to 7.1e-4 on these models, which the second allows for.
SAME_CACHE_BOUND = 1e-3
PLAIN_BOUND = 1.5e-3

every_instruction_set = pytest.mark.parametrize("cpu", ["c", "avx2", "avx512"])


def check(weft, scratch, folder, name, cpu):
    with np.load(REFERENCES / f"{name}.npz") as archive:
        reference = dict(archive)
    assert tiny_models.fingerprint(folder) == reference["fingerprint"], "the model changed: run `make references`"
    ids, saved = scratch / "ids.json", scratch / "logits.npy"
    ids.write_text(json.dumps(reference["ids"].tolist()))
    weft("eval", folder, "--quant", "none", "--ids", ids, "--save-logits", saved, env={"WEFT_CPU": cpu})
    logits = np.load(saved)
    assert (logits.dtype, logits.shape) == (np.float32, tuple(reference["shape"]))
    assert distance(logits, reference, "half") <= SAME_CACHE_BOUND
    assert distance(logits, reference, "plain") <= PLAIN_BOUND


@every_instruction_set
@pytest.mark.parametrize("name", tiny_models.MODELS)
def test_tiny_model(weft, tmp_path, tiny, name, cpu):
    check(weft, tmp_path, tiny(name), name, cpu)


@every_instruction_set
def test_real_model(weft, tmp_path, smollm, cpu):
    check(weft, tmp_path, smollm, "smollm", cpu)
