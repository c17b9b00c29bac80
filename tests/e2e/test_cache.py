"""The prefix cache as users meet it: an agent's session, restarts, and a folder that cannot be trusted."""

import os
import random
import resource
import shutil
import stat
import time
from pathlib import Path

import pytest
from serving import scripted_server, serve, tool, user, write_model

FIXTURES = Path(__file__).parents[1] / "fixtures"
MINI = FIXTURES / "mini"


def prose(seed, length):
    """Of so many tokens, for the tiny tokenizers."""
    return "".join(random.Random(seed).choices("ABCDEFGH", k=length))


def records(folder):
    return sorted(Path(folder).glob("*.kv"))


def size_of(folder):
    return sum(file.stat().st_size for file in records(folder))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("cache") / "model")


@pytest.fixture(params=["hybrid", "llama"])
def model(request, hybrid, tiny):
    return hybrid if request.param == "hybrid" else tiny("llama")


def run(weft, model, prompt, *args, **options):
    sampling = ("--max-tokens", 12, "--temperature", 1, "--seed", 3, "--cache-dir", weft.home / "cache")
    return weft.json(
        "run", model, prompt, *sampling, "--quant", "none", "--ctx", 1000, "--threads", 1, *args, **options
    )


# ---- On disk ----


def test_run_resumes_from_the_disk(weft, model):
    folder = weft.home / "cache"
    cold, warm = run(weft, model, prose(1, 600)), run(weft, model, prose(1, 600))
    assert cold["cached_tokens"] == 0 and warm["cached_tokens"] >= 576 and warm["tokens"] == cold["tokens"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in records(folder)} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    before = {file: file.stat().st_ino for file in records(folder)}
    run(weft, model, prose(1, 800))
    assert {file: file.stat().st_ino for file in before} == before and len(before) < len(records(folder)) < 2 * len(
        before
    )

    (folder / "notes.kv").write_text("mine")
    held = weft.json("cache")
    assert (held["files"], held["bytes"]) == (len(records(folder)) - 1, size_of(folder) - 4)
    assert weft.json("cache", "clear")["files"] == 0 and [path.name for path in folder.iterdir()] == ["notes.kv"]
    assert run(weft, model, prose(1, 600), "--cache-dir", "none")["tokens"] == cold["tokens"]
    assert weft.json("cache")["files"] == 0


def test_other_weights_and_numerics_do_not_share(weft, own):
    model = own("llama")
    assert [run(weft, model, prose(1, 400))["cached_tokens"] for _ in range(2)] == [0, 384]
    assert run(weft, model, prose(1, 400), "--quant", "q8")["cached_tokens"] == 0
    if "(c)" not in weft("run", model, "a", "--max-tokens", 1).stderr:
        assert run(weft, model, prose(1, 400), "--device", "cpu", env={"WEFT_CPU": "c"})["cached_tokens"] == 0
    weights = sorted(model.glob("*.safetensors"))[0]
    data = bytearray(weights.read_bytes())
    data[-2] ^= 1
    weights.write_bytes(data)
    assert run(weft, model, prose(1, 400))["cached_tokens"] == 0


def flip(file, choice, part):
    data = bytearray(file.read_bytes())
    data[choice.choice(range(len(data))[part])] ^= 1 << choice.randrange(8)
    file.write_bytes(data)


DAMAGE = {
    "header": lambda file, choice: flip(file, choice, slice(48)),
    "state": lambda file, choice: flip(file, choice, slice(48, None)),
    "cut": lambda file, choice: os.truncate(file, choice.randrange(file.stat().st_size)),
    "gone": lambda file, _: file.unlink(),
    "swapped": lambda file, choice: shutil.copy(choice.choice([f for f in records(file.parent) if f != file]), file),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_costs_only_time(weft, model, damage):
    choice, folder = random.Random(damage), weft.home / "cache"
    expected = run(weft, model, prose(2, 500))["tokens"]
    whole = run(weft, model, prose(2, 500))["cached_tokens"]
    cached = []
    for _ in range(4):
        DAMAGE[damage](choice.choice(records(folder)), choice)
        (folder / "weft-ledger").write_bytes(choice.randbytes(16))
        reply = run(weft, model, prose(2, 500))
        assert reply["tokens"] == expected
        cached.append(reply["cached_tokens"])
    assert min(cached) < whole == run(weft, model, prose(2, 500))["cached_tokens"]


def test_a_folder_that_cannot_be_written(weft, model, tmp_path):
    expected = run(weft, model, prose(2, 500), "--cache-dir", "none")["tokens"]
    (tmp_path / "file").touch()
    assert run(weft, model, prose(2, 500), "--cache-dir", tmp_path / "file/below")["tokens"] == expected
    full = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))}
    assert run(weft, model, prose(2, 500), **full)["tokens"] == expected
    assert [path.name for path in (weft.home / "cache").iterdir()] == ["weft-ledger"]


def test_processes_share_the_folder_and_its_budget(weft, tiny):
    model, folder = tiny("llama"), weft.home / "cache"
    run(weft, model, prose(0, 700))
    budget = int(2.5 * size_of(folder))
    arguments = ("--max-tokens", 1, "--quant", "none", "--threads", 1, "--ctx", 1000, "--cache-size", budget)
    processes = [weft.start("run", model, prose(seed, 700), *arguments, "--cache-dir", folder) for seed in range(1, 6)]
    assert [(process.communicate(), process.returncode)[1] for process in processes] == [0] * 5
    assert budget / 2 < size_of(folder) <= budget
    run(weft, model, prose(9, 700), "--cache-size", budget)
    assert run(weft, model, prose(9, 700))["cached_tokens"] == 704 and size_of(folder) <= budget

    weft("cache", "clear")
    run(weft, model, prose(9, 700), "--cache-size", budget // 5)  # its start is kept, not its end
    assert size_of(folder) <= budget // 5 and run(weft, model, prose(9, 700))["cached_tokens"] >= 256


def test_kills_at_random_moments(weft, hybrid):
    choice = random.Random(1)
    prompts = [prose(seed, 900) for seed in range(3)]
    start = time.monotonic()
    expected = [run(weft, hybrid, prompt, "--cache-dir", "none")["tokens"] for prompt in prompts]
    lifetime = (time.monotonic() - start) / len(prompts)
    for _ in range(int(os.environ.get("KILLS", 10))):
        which, budget = choice.randrange(3), ("--cache-size", "400K", "--cache-dir", weft.home / "cache")
        with weft.start(
            "run", hybrid, prompts[which], "--quant", "none", "--ctx", 1000, "--max-tokens", 12, *budget
        ) as process:
            time.sleep(choice.uniform(0.3, 1.3) * lifetime)
            process.kill()
        assert run(weft, hybrid, prompts[which], *budget)["tokens"] == expected[which]
        assert size_of(weft.home / "cache") <= 400_000


@pytest.mark.parametrize("draft", ["mtp", MINI / "dflash"], ids=["mtp", "dflash"])
def test_a_drafter_is_at_full_strength_after_a_restart(weft, draft):
    prompt = Path(shutil.__file__).read_text("utf-8")[6000:7300]
    arguments = ("--raw", "--draft", draft, "--tree", 8, "--max-tokens", 40, "--temperature", 0)
    run(weft, MINI / "target", prompt, "--raw", "--draft", "none")  # records without the drafter's are of no use to it
    cold, warm = (run(weft, MINI / "target", prompt, *arguments) for _ in range(2))
    assert (cold["cached_tokens"], warm["cached_tokens"]) == (0, warm["prompt_tokens"] - 1)
    assert warm["tokens"] == cold["tokens"] and warm["tokens_per_pass"] == cold["tokens_per_pass"] > 1.1


def test_records_of_weft_0_1_are_recomputed_and_still_counted(weft, tmp_path):
    """That release wrote them for this very model and prompt."""
    model = write_model(tmp_path / "model")
    os.utime(model / "model.safetensors", (1e9, 1e9))
    folder = shutil.copytree(FIXTURES / "cache-1", weft.home / "cache")
    assert weft.json("cache")["bytes"] == size_of(folder) > 0
    assert run(weft, model, prose(1, 260), "--device", "cpu", env={"WEFT_CPU": "c"})["cached_tokens"] == 0
    assert weft.json("cache", "clear")["files"] == 0 and records(folder) == []


# ---- In memory ----


def ask(server, messages, **fields):
    reply = server.chat(*messages, **{"max_tokens": 6, "temperature": 1, "seed": 1} | fields)
    usage = reply["usage"]
    return reply["choices"][0]["message"], usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]


def system(text):
    return {"role": "system", "content": text}


def test_side_requests_do_not_displace_a_conversation(weft, model):
    with serve(
        weft, model, "--ctx", 1000, "--cache-memory", "400K", "--cache-dir", "none", "--quant", "none"
    ) as server:
        long = [system(prose(1, 700)), user("first")]
        said, _ = ask(server, long)
        assert ask(server, long)[0] == said
        for title in range(25):
            ask(server, [system(prose(1, 27) + "Z"), user(prose(title, 90))])
        again, computed = ask(server, long)
        assert again == said and computed < 30
        assert ask(server, [long[0], user("another")])[1] < 30


def test_a_miss_says_where_the_prompts_part(weft, hybrid):
    with serve(weft, hybrid, "--ctx", 2000, "--cache-dir", "none") as server:
        costs = [ask(server, [system(f"{prose(1, 500)}{day}{prose(2, 300)}"), user("q")])[1] for day in "123"]
        assert "at token 505" in server.next_line("leaves an earlier prompt")
        assert costs[0] == costs[1] > 800 and costs[2] < 350


def test_a_cancelled_prefill_keeps_what_it_finished(weft, hybrid):
    body = {"messages": [user(prose(1, 150_000))], "stream": True}
    with serve(weft, hybrid, "--ctx", 200_000, "--cache-dir", "none", "--device", "cpu") as server:
        for _ in range(2):
            connection = server.connect("/v1/chat/completions", body)
            connection.getresponse()
            time.sleep(0.4)
            connection.close()
            done = server.metric("prompt_tokens_computed_total")
            server.next_line(" 499 ")
            server.wait_until_idle()
        assert server.metric("prompt_tokens_cached_total") >= done > 0


def test_idle_time_prefills_the_history_as_it_will_come_back(tmp_path):
    """The client drops the reasoning, and the template drops a whole tool loop's when the next question comes."""
    call = "<tool_call>\n<function=look>\n</function>\n</tool_call>"
    with scripted_server(tmp_path) as server:
        history = [system(prose(1, 1000)), user("q")]
        for keeps_reasoning in (True, False):
            for step in range(4):
                server.say(f"{prose(step, 80)}\n</think>\n\n{prose(step, 70)}{call if step < 3 else ''}")
                said, computed = ask(server, history, tools=[tool("look")], reasoning_effort="high", max_tokens=None)
                assert computed < 100 + 25 or len(history) == 2
                said = said if keeps_reasoning else said | {"reasoning_content": None}
                history += [said, {"role": "tool" if step < 3 else "user", "content": prose(step, 100)}]
