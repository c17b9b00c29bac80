"""--trace and --profile."""

import json
import re

import mini
import pytest
from serving import serve


def run(weft, model, *flags):
    plainly = ("--raw", "--temperature", 0, "--draft", "none", "--device", "cpu")
    return weft("run", model, "Hello", *plainly, "--max-tokens", 5, "--json", *flags)


@pytest.mark.parametrize(("name", "operation"), [("llama", "gated"), ("qwen35-moe", "experts")])
def test_a_trace_nests_and_counts_the_bytes_of_a_pass(weft, tiny, tmp_path, name, operation):
    plain, file = json.loads(run(weft, tiny(name)).stdout), tmp_path / "my träce.json"
    traced = run(weft, tiny(name), "--trace", file, "--profile")
    assert json.loads(traced.stdout)["tokens"] == plain["tokens"]
    events = json.loads(file.read_text())["traceEvents"]
    spans = [(round(e["ts"] * 1000), round(e["ts"] * 1000) + round(e["dur"] * 1000), e) for e in events if "dur" in e]
    assert [event["ph"] for event in events if event["name"] == "request"] == ["b", "e"]
    steps = [span for span in spans if span[2]["name"] == "step"]
    assert len(steps) == 5 and {"load", "sample", "attend", operation} <= {event["name"] for event in events}
    assert not any(a < c < b < d for a, b, _ in spans for c, d, _ in spans)

    start, end, _ = steps[-1]
    read = sum(event.get("args", {}).get("bytes", 0) for at, _, event in spans if start <= at <= end)
    assert read == pytest.approx(weft.json("info", tiny(name))["bytes_per_token"], rel=0.05 if name == "llama" else 0.5)

    calls, ms = re.search(rf"^{operation} +(\d+) +([\d.]+) +[\d.]+% +[\d.]+ +[\d.]+$", traced.stderr, re.M).groups()
    lengths = [event["dur"] for event in events if event["name"] == operation]
    assert int(calls) == len(lengths) and float(ms) == pytest.approx(sum(lengths) / 1000, abs=0.1)
    assert float(re.search(r"^in all +[\d.]+ +([\d.]+)%", traced.stderr, re.M)[1]) <= 100


def test_a_profile_covers_the_drafter(weft):
    said = weft("run", mini.TARGET, "def f(", "--raw", "--draft", mini.DFLASH, "--max-tokens", 9, "--profile")
    assert re.search(r"^draft +[1-9]", said.stderr, re.M)


def test_a_server_writes_its_trace_when_it_stops(weft, tiny, tmp_path):
    with serve(weft, tiny("llama"), "--trace", tmp_path / "trace") as server:
        for prompt in ("one", "two"):
            server.post("/v1/completions", {"prompt": prompt, "max_tokens": 3})
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    assert len({event["id"] for event in events if event["name"] == "request"}) == 2


def test_a_trace_that_cannot_be_written_is_refused_at_once(weft, tmp_path):
    assert "cannot write" in weft.refusal("run", "no model", "Hello", "--trace", tmp_path / "no" / "file")
    assert "file's name" in weft.refusal("run", "no model", "Hello", "--trace", tmp_path, status=2)
    assert "no model at" in weft.refusal("run", "no model", "Hello", "--trace", tmp_path / "file", "--profile")
    assert [file.name for file in tmp_path.iterdir()] == ["file"]
