#!/usr/bin/env python3
"""Measure a model on two ranks against one process. Each gets one core, and each rank a network namespace.

    sudo bench/splitting.py MODEL prefill crowd link [--peer FOLDER FILE]

prefill  a prompt of some 2,000 tokens
crowd    four replies at once
link     one reply, with 2 ms added to the round trip; and the same with llama.cpp's RPC backend, whose programs are in
         FOLDER, on the GGUF FILE
"""

import argparse
import contextlib
import http.client
import os
import re
import shlex
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from hosts import Hosts, hosts
from serving import HERE, PROMPTS, ask, request

PEER_PORT, RPC_PORT = 8080, 50052


def on_core(number: int) -> list[str]:
    return ["taskset", "-c", str(sorted(os.sched_getaffinity(0))[number])]


@contextlib.contextmanager
def running(command: list[str], output: int = subprocess.DEVNULL) -> Iterator["subprocess.Popen[str]"]:
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.DEVNULL, text=True) as it:
        try:
            yield it
        finally:
            it.terminate()


@contextlib.contextmanager
def weft(args: argparse.Namespace, net: Hosts, ranks: int) -> Iterator[str]:
    serve = [args.weft, "serve", args.model, "--port", "0", "--cache-dir", "none", "--threads", "1", "--device", "cpu"]
    serve += shlex.split(args.flags)
    command = [*net.on(0), *on_core(0), *serve]
    if ranks == 2:
        command = [*net.mpirun(), "-n", "1", *on_core(0), *serve, ":", "-n", "1", *on_core(1), *serve]
    with running(command, subprocess.PIPE) as process:
        found = re.search(r"http://[\d.:]+", process.stdout.readline() if process.stdout else "")
        if not found:
            raise SystemExit(f"`{shlex.join(command)}` did not start")
        yield found[0]


def is_healthy(port: int) -> bool:
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextlib.contextmanager
def peer(args: argparse.Namespace, net: Hosts) -> Iterator[str]:
    folder, far = Path(args.peer[0]), net.addresses[1]
    lend = [str(folder / "ggml-rpc-server"), "-H", far, "-p", str(RPC_PORT), "-t", "1"]
    serve = [str(folder / "llama-server"), "-m", args.peer[1], "--port", str(PEER_PORT), "-t", "1", "-np", "1"]
    serve += ["--rpc", f"{far}:{RPC_PORT}", "-ngl", str(args.peer_layers), *shlex.split(args.peer_flags)]
    with running([*net.on(1), *on_core(1), *lend]):
        time.sleep(1)
        with running([*net.on(0), *on_core(0), *serve]) as process:
            while not is_healthy(PEER_PORT):
                if process.poll() is not None:
                    raise SystemExit(f"`{shlex.join(serve)}` did not start")
                time.sleep(0.5)
            yield f"http://127.0.0.1:{PEER_PORT}"


def prefill(url: str, number: int) -> float:
    text = f"{number}. " + "\n".join(PROMPTS * 20)[:8000]
    reply = ask(url, request(text, max_tokens=1))
    return 1 / (time.monotonic() - reply.sent)


def crowd(url: str, number: int) -> float:
    bodies = [request(PROMPTS[(4 * number + i) % len(PROMPTS)]) for i in range(4)]
    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(lambda body: ask(url, body), bodies))
    return sum(r.tokens for r in replies) / (max(r.last for r in replies) - min(r.sent for r in replies))


def link(url: str, number: int) -> float:
    return ask(url, request(PROMPTS[number % len(PROMPTS)])).rate


def compare(measure: Callable[[str, int], float], urls: dict[str, str], rounds: int) -> None:
    """The servers take turns, and each round's speeds are set against each other."""
    for url in urls.values():
        ask(url, request("Say hello.", max_tokens=16))
    speeds = [{name: measure(url, number) for name, url in urls.items()} for number in range(rounds)]
    for other in list(urls)[1:]:
        ratios = [each["two ranks"] / each[other] for each in speeds]
        print(f"{measure.__name__}: {median(ratios):.2f} times {other} ({min(ratios):.2f} to {max(ratios):.2f})")


def main() -> None:
    measures = {f.__name__: f for f in (prefill, crowd, link)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("measures", nargs="+", choices=measures)
    parser.add_argument("--weft", default=str(HERE.parent / "build" / "weft"))
    parser.add_argument("--flags", default="", help="more flags for `weft serve`")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", nargs=2, metavar=("FOLDER", "FILE"))
    parser.add_argument("--peer-layers", type=int, default=12, help="how many lie on its second host")
    parser.add_argument("--peer-flags", default="", help="more flags for `llama-server`")
    args = parser.parse_args()
    for name in args.measures:
        with hosts(2, 0.002 if name == "link" else 0) as net, net.visit(0), contextlib.ExitStack() as servers:
            urls = {"two ranks": servers.enter_context(weft(args, net, 2))}
            urls["one process"] = servers.enter_context(weft(args, net, 1))
            if name == "link" and args.peer:
                urls["llama.cpp with RPC"] = servers.enter_context(peer(args, net))
            compare(measures[name], urls, args.rounds)


if __name__ == "__main__":
    main()
