"""A model's layers on several devices, and on several ranks of MPI. All of them are this machine's CPU."""

import concurrent.futures
import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest
import vision_cases
from conftest import PROGRAM
from hosts import hosts
from serving import Server, serve, user, wait_until

MINI = Path(__file__).parents[1] / "fixtures/mini"
LONG = " ".join(f"word {i * i % 97}" for i in range(110))
TEXTS = ["hi", "def f(", LONG, LONG + " and more", LONG[:500] + " otherwise"]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
LOOPBACK = ["--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", "lo", "--mca", "oob_tcp_if_include", "lo"]
needs_mpi = pytest.mark.skipif(
    not shutil.which("mpirun") or b"MPI_Init_thread" not in PROGRAM.read_bytes(), reason="this build has no MPI"
)

needs_root = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="namespaces need root and iproute2")


def reply(server, text):
    body = {"prompt": text, "max_tokens": 12, "temperature": 0.8, "seed": 1, "logprobs": 1, "ignore_eos": True}
    choice = server.post("/v1/completions", body)["choices"][0]
    return choice["text"], choice["logprobs"]["token_logprobs"]


def replies(server):
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        return list(threads.map(lambda text: reply(server, text), TEXTS * 2))


@contextlib.contextmanager
def serve_on_ranks(weft, count, model, *args, env=None, mpirun=MPIRUN + LOOPBACK):
    call = [*mpirun, "-n", count, PROGRAM, "serve", model, "--port", 0, "--threads", 1, *args]
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(list(map(str, call)), env=os.environ | weft.env | (env or {}), **options) as process:
        try:
            yield Server(process, process.stderr)
        finally:
            process.terminate()
            process.wait(60)


def is_weft(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/exe").samefile(PROGRAM)
    return False


def process_of(server, rank):
    children = subprocess.check_output(["pgrep", "-P", str(server.process.pid)]).split()
    wanted = f"OMPI_COMM_WORLD_RANK={rank}\0".encode()
    return next(int(pid) for pid in children if wanted in Path(f"/proc/{int(pid)}/environ").read_bytes())


@pytest.mark.parametrize("name", ["llama", "qwen35-moe", "gemma3", "gpt-oss-mxfp4", "deepseek4"])
def test_devices_change_no_bit(weft, tiny, name):
    options = "--quant", "none", "--tree", 6, "--cache-dir", "none"
    with serve(weft, tiny(name), *options, "--device", "cpu") as server:
        expected = replies(server)
    with serve(weft, tiny(name), *options, "--device", "cpu,cpu") as server:
        assert replies(server) == expected


@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="this machine has no NVIDIA GPU")
@pytest.mark.parametrize("devices", ["cuda,cuda", "cuda,vulkan", "vulkan,cuda"])
def test_a_placement_on_a_gpu_is_exact(weft, devices):
    """Trees, batches and cache hits, against plain decoding of one request at a time."""
    options = "--device", devices, "--cache-dir", "none", "--memory", "2G", "--ctx", 2048
    if weft("run", MINI / "target", "hi", "--raw", "--device", devices, "--max-tokens", 1, check=False).returncode:
        pytest.skip(f"this build or machine cannot open {devices}")
    with serve(weft, MINI / "target", *options, "--draft", "none") as server:
        expected = [reply(server, text) for text in TEXTS] * 2
    with serve(weft, MINI / "target", *options, "--draft", MINI / "dflash2", "--tree", 12) as server:
        assert replies(server) == expected


def test_images_on_two_devices(weft, tmp_path):
    vision_cases.pattern(150, 70).save(tmp_path / "a.png")
    for name in "gemma4", "qwen35":
        call = "run", vision_cases.FOLDER / name, "--file", tmp_path / "a.png", "?", "--seed", 1, "--max-tokens", 20
        assert weft.json(*call, "--device", "cpu,cpu")["tokens"] == weft.json(*call, "--device", "cpu")["tokens"]


def test_the_placement_is_shown_and_bad_ones_are_refused(weft, tiny):
    said = weft("run", tiny("llama"), "hi", "--max-tokens", 1, "--device", "cpu,cpu").stderr
    assert re.search(r"layers 0 to \d and the head: cpu.*\n.*layers \d to \d: cpu", said)
    for devices, words in {"cpu,": "unknown device", "cpu,auto": "cannot hold auto", "cpu," * 9 + "cpu": "few"}.items():
        assert words in weft("run", tiny("llama"), "hi", "--device", devices, check=False).stderr
    assert "share" in weft.refusal("run", tiny("gemma4-small"), "hi", "--device", "cpu,cpu")


@needs_mpi
@pytest.mark.heavy
@pytest.mark.parametrize(("name", "count"), [("mini", 2), ("mini", 3), ("qwen35-moe", 3), ("gpt-oss-mxfp4", 2)])
def test_ranks_change_no_bit(weft, tiny, tmp_path, name, count):
    model = MINI / "target" if name == "mini" else tiny(name)
    options = ("--draft", f"{MINI}/dflash,{MINI}/weaver") if name == "mini" else ("--tree", 6)
    options += ("--device", "cpu", "--cache-dir")
    with serve(weft, model, *options, "none") as server:
        expected = replies(server)
    with serve_on_ranks(weft, count, model, *options, "none") as server:
        assert replies(server) == expected
    with serve_on_ranks(weft, count, model, *options, tmp_path / "kv") as server:
        reply(server, LONG)
        os.kill(process_of(server, 0), signal.SIGTERM)
        assert server.process.wait(60) == 0
    with serve_on_ranks(weft, count, model, *options, tmp_path / "kv") as server:
        assert reply(server, LONG) == expected[2]
        assert int(re.search(r"(\d+) cached", server.next_line(" cached,"))[1]) > 200


@needs_mpi
@needs_root
@pytest.mark.heavy
@pytest.mark.parametrize(("count", "round_trip"), [(2, 0.002), (3, 0)])
def test_ranks_on_hosts_of_their_own(weft, count, round_trip):
    """Its drafter reads the activations of several stages, and its recurrent layers keep each pass's draft tokens."""
    options = "--draft", f"{MINI}/dflash,{MINI}/weaver", "--tree", 12, "--device", "cpu", "--cache-dir", "none"
    with serve(weft, MINI / "target", *options) as server:
        expected = replies(server)
    env = {"WEFT_RANK_TIMEOUT": "4"}
    with (
        hosts(count, round_trip) as net,
        net.visit(0),
        serve_on_ranks(weft, count, MINI / "target", *options, env=env, mpirun=net.mpirun()) as server,
    ):
        assert replies(server) == expected
        if round_trip:
            return
        assert sum(map(is_weft, net.processes())) == count
        with net.unplugged(2):
            answer = server.fetch("/v1/completions", {"prompt": "hi"})
            assert answer.status >= 500 and f"rank 2 ({net.addresses[2]})" in answer.text
            wait_until(lambda: not any(map(is_weft, net.processes())), 30)
        assert server.process.wait(30) != 0  # mpirun waits to hear from every host


@needs_mpi
@pytest.mark.heavy
def test_a_rank_with_another_file_is_named(weft, own, tmp_path):
    shutil.copytree(own("llama"), tmp_path / "0/model")
    shutil.copytree(own("qwen3"), tmp_path / "1/model")
    each = [["-n", "1", "--wdir", tmp_path / rank, PROGRAM, "run", "model", "hi", "--quant", "none"] for rank in "01"]
    call = [*MPIRUN, *LOOPBACK, *each[0], ":", *each[1]]
    done = subprocess.run(call, env=os.environ | weft.env, input="", capture_output=True, text=True, timeout=60)
    assert done.returncode != 0 and re.search("rank 1 .* is not the model that rank 0 has", done.stderr)


@needs_mpi
@pytest.mark.heavy
@pytest.mark.parametrize("how", [signal.SIGSTOP, signal.SIGKILL])
def test_a_rank_that_hangs_or_dies_ends_the_job(weft, tiny, how):
    with serve_on_ranks(weft, 2, tiny("llama"), "--device", "cpu", env={"WEFT_RANK_TIMEOUT": "4"}) as server:
        reply(server, "hi")
        os.kill(process_of(server, 1), how)
        start = time.monotonic()
        if how == signal.SIGSTOP:
            answer = server.fetch("/v1/chat/completions", {"messages": [user("hi")]})
            assert answer.status >= 500 and "rank 1" in answer.text
        assert server.process.wait(30) != 0 and time.monotonic() - start < 30
        server.reader.join()
        assert "rank 1" in server.rest_of_log()


@pytest.mark.skipif(not shutil.which("haproxy"), reason="HAProxy is not installed")
def test_haproxy_keeps_a_conversation_on_its_replica(weft, tiny, tmp_path):
    def ask(conversation):
        headers = {"Content-Type": "application/json", "X-Conversation": str(conversation)}
        body = json.dumps({"prompt": "hi", "max_tokens": 1}).encode()
        with contextlib.suppress(OSError):
            return json.load(urllib.request.urlopen(urllib.request.Request(url, body, headers)))["model"]

    with (
        serve(weft, tiny("llama")) as a,
        serve(weft, tiny("qwen3")) as b,
        socket.create_server(("127.0.0.1", 0)) as door,
    ):
        url = f"http://127.0.0.1:{door.getsockname()[1]}/v1/completions"
        text = (Path(__file__).parents[2] / "packaging/haproxy.cfg").read_text()
        text = text.replace("127.0.0.1:8080", f"fd@{door.fileno()}")
        text = text.replace("192.0.2.1:8080", f"127.0.0.1:{a.port}").replace("192.0.2.2:8080", f"127.0.0.1:{b.port}")
        (tmp_path / "haproxy.cfg").write_text(text)
        with subprocess.Popen(["haproxy", "-f", tmp_path / "haproxy.cfg"], pass_fds=[door.fileno()]) as proxy:
            try:
                wait_until(lambda: ask(0))
                first = [ask(i) for i in range(20)]
                assert len(set(first)) == 2 and all(first) and [ask(i) for i in reversed(range(20))] == first[::-1]
            finally:
                proxy.kill()
