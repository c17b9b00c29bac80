"""A wrong drafter changes no text, so its answers are held to those of llama.cpp and lalamo."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import tiny_drafters
from conftest import PROGRAM
from tiny_drafters import DFLASH, FIXTURES, MTP, NARROW, PTH, UZU, WEAVERS, write_dflash, write_weaver

BOUND = 0.01  # the logits' deviation is 1; keys and values are rounded to f16


def ask(weft, model, draft, steps, quant="none"):
    """The tokens and the logits of every answer."""
    call = [PROGRAM.with_name("draft_logits"), model, quant, str(draft)]
    done = subprocess.run(call, input=json.dumps(steps), capture_output=True, text=True, env=os.environ | weft.env)
    assert done.returncode == 0, done.stderr
    answers = np.array([json.loads(line) for line in done.stdout.splitlines()])
    return answers[..., 0].astype(int), answers[..., 1]


def errors(weft, model, draft, target, reference, quant="none"):
    """For each answer and rank, the error of that token's logit; NaN if the reference did not keep the token."""
    tokens, logits = ask(weft, model, draft, tiny_drafters.rounds(target)[0], quant)
    recorded = np.load(FIXTURES / f"{reference}.npz")
    same = tokens[:, :, None] == recorded["tokens"][:, None, :]
    expected = np.where(same.any(axis=2), (same * recorded["logits"][:, None, :]).sum(axis=2), np.nan)
    by_rank = recorded["logits"][:, : tokens.shape[1]]
    return np.maximum(np.abs(logits - expected), np.abs(logits - by_rank))


def check(*args):
    worst = errors(*args).max()
    print(f"largest error {worst:.4f}")
    assert worst < BOUND


@pytest.mark.parametrize("name", MTP)
@pytest.mark.parametrize("form", ["safetensors", "gguf"])
def test_mtp(weft, tiny, gguf, name, form):
    check(weft, gguf(MTP[name]) if form == "gguf" else tiny(name), "mtp", name, f"mtp-{name}")


@pytest.mark.parametrize("name", DFLASH)
def test_dflash(weft, tiny, tmp_path, name):
    target = DFLASH[name].target
    check(weft, tiny(target), write_dflash(tmp_path / "dflash", name), target, name)


def test_dflash_with_a_gguf_target_and_keys_in_their_other_places(weft, gguf, tmp_path):
    config = tiny_drafters.dflash_config("sliding")
    moved = {"block_size": None, "dflash_config": config["dflash_config"] | {"block_size": config["block_size"]}}
    moved |= {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": config["rope_theta"]}}
    check(weft, gguf("qwen35"), write_dflash(tmp_path / "dflash", "sliding", **moved), "qwen35", "sliding")


def check_weaver(weft, tiny, tmp_path, name, weaver):
    dflash = WEAVERS[name].dflash
    target = DFLASH[dflash].target
    check(weft, tiny(target), f"{write_dflash(tmp_path / 'dflash', dflash)},{weaver}", target, name)


@pytest.mark.parametrize("name", WEAVERS)
def test_weaver_from_safetensors(weft, tiny, tmp_path, name):
    check_weaver(weft, tiny, tmp_path, name, write_weaver(tmp_path / "weaver", name))


@pytest.mark.parametrize("name", PTH)
def test_weaver_from_pth(weft, tiny, tmp_path, name):
    check_weaver(weft, tiny, tmp_path, name, shutil.copy(FIXTURES / f"{name}.pth", tmp_path / "wëaver 1.pth"))


@pytest.mark.parametrize("name", UZU)
@pytest.mark.parametrize("inside", ["", "speculator"])
def test_uzu(weft, tiny, name, inside):
    check(weft, tiny(NARROW), FIXTURES / name / inside, NARROW, name)
