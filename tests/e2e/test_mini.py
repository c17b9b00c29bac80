"""Trained drafters keep their tokens per pass. A wrong drafter changes no token, so only this figure can show it."""

import mini
import pytest

# With a tree of 16, greedy and at temperature 1. The text is fixed by the seed, so there is little noise to allow for.
MEASURED = {"mtp": (4.27, 2.72), "dflash": (3.34, 2.33), "weaver": (4.71, 2.95), "dflash2": (4.46, 2.65)}
MEASURED_DFLASH2_CHAIN = 3.79
SLACK = 0.96


def replies(weft, temperature, *flags, quant="none"):
    sampling = ("--temperature", temperature, "--seed", 1)
    return [mini.reply(weft, prompt, *sampling, *flags, quant=quant) for prompt in mini.PROMPTS]


def speculate(weft, temperature, quant):
    """Each drafter's tokens per pass."""
    plain = [reply["tokens"] for reply in replies(weft, temperature, "--draft", "none", quant=quant)]
    figures = {}
    for name, draft in mini.DRAFTS.items():
        guessed = replies(weft, temperature, "--draft", draft, "--tree", 16, quant=quant)
        assert [reply["tokens"] for reply in guessed] == plain, name
        figures[name] = mini.tokens_per_pass(guessed)
    return figures


@pytest.mark.heavy
@pytest.mark.parametrize("temperature", [0, 1])
def test_tokens_per_pass(weft, temperature):
    figures = speculate(weft, temperature, "none")
    assert {name: f for name, f in figures.items() if f < SLACK * MEASURED[name][temperature]} == {}
    assert figures["weaver"] > 1.1 * figures["dflash"]


@pytest.mark.heavy
def test_a_tree_of_pairs_beats_the_best_path(weft):
    chain = mini.tokens_per_pass(replies(weft, 0, "--draft", mini.DFLASH2, "--tree", 16, "--chain"))
    tree = mini.tokens_per_pass(replies(weft, 0, "--draft", mini.DFLASH2, "--tree", 32))
    assert tree > 1.25 * chain > 1.25 * SLACK * MEASURED_DFLASH2_CHAIN


@pytest.mark.heavy
def test_rounded_drafters_still_guess(weft):
    """The rounded target writes another text, and not the same one on every processor."""
    figures = speculate(weft, 0, "q4")
    assert {name: f for name, f in figures.items() if f < 0.6 * MEASURED[name][0]} == {}


def test_the_fixture_stays_small():
    assert sum(file.stat().st_size for file in mini.FOLDER.rglob("*") if file.is_file()) <= 12_000_000
