#!/usr/bin/env python3
"""Play an agent's session against a server, and count the prompt tokens that its requests wait for.

    bench/agent_session.py MODEL.gguf                       weft, by build/scripted_server (`make test` builds it)
    bench/agent_session.py MODEL.gguf --llama llama-server  llama.cpp

The session has 20 turns after a long opening: tool loops, reasoning that the client drops, a billing line that changes,
title requests, a retry and a restart. The model, a Qwen3.5 of any weights, is made to say the same replies in both
servers. Sizes are in letters, each of which is one token of the tests' tokenizer.
"""

import argparse
import json
import random
import re
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

Message = dict[str, Any]
READ = {"name": "read", "parameters": {"type": "object", "properties": {"path": {"type": "string"}}}}
TURNS, RETRY_AT, RESTART_AT, CONTEXT = 20, 7, 13, 65536
letters = random.Random(1)


def prose(length: int) -> str:
    return "".join(letters.choices("ABCDEFGH", k=length))


class Server:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.script, self.cache = args, folder / "script.json", folder / "cache"
        self.start()

    def start(self) -> None:
        if self.args.llama:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            command = [self.args.llama, "-m", self.args.model, "-c", str(CONTEXT), "-t", "1", "--port", str(port)]
        else:
            command = [self.args.weft, self.args.model, str(self.script), str(CONTEXT), str(self.cache)]
        log = self.script.with_name("log")
        with log.open("w") as output:
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output)
        while not (found := re.search(r"http://127.0.0.1:\d+", log.read_text(errors="replace"))):
            if self.process.poll() is not None:
                raise SystemExit(log.read_text(errors="replace"))
            time.sleep(0.1)
        self.url = found[0]
        time.sleep(1)

    def stop(self) -> None:
        if self.args.llama:
            self.process.terminate()
        self.process.communicate()

    def post(self, messages: list[Message], reply: str, **fields: object) -> Message:
        self.script.write_text(json.dumps({"replies": [reply]}))
        body = {"messages": messages, "chat_template_kwargs": {"enable_thinking": True}} | fields
        if self.args.llama:  # it takes a grammar only if it is not to parse calls
            body |= {"grammar": "root ::= " + json.dumps(reply), "tool_choice": "none"}
        request = urllib.request.Request(self.url + "/v1/chat/completions", json.dumps(body).encode())
        with urllib.request.urlopen(request) as response:
            usage: Message = json.load(response)["usage"]
        return usage

    def rest(self) -> None:
        while self.args.idle and not self.args.llama:
            time.sleep(0.1)
            with urllib.request.urlopen(self.url + "/metrics") as response:
                if b"weft_conversations_expected 0" in response.read():
                    return


def play(server: Server, opening: int) -> tuple[int, int, int]:
    """Returns the tokens that the client added, those that requests waited for, and the final length."""
    system = prose(opening)
    history: list[Message] = [{"role": "user", "content": prose(200)}]
    added = waited = length = 0
    for turn in range(TURNS + 1):
        if turn == RESTART_AT:
            server.stop()
            server.start()
        # llama-server does not drop the line on this route, so it is spared it.
        billing = "" if server.args.llama else f"x-anthropic-billing-header: cc_version=2; cch={turn:05x};\n"
        text, path, calls = prose(120), prose(20), turn % 5 < 4
        call = f"\n\n<tool_call>\n<function=read>\n<parameter=path>\n{path}\n</parameter>\n</function>\n</tool_call>"
        reply = f"{prose(300)}\n</think>\n\n{text}{call if calls else ''}"
        for attempt in range(2 if turn == RETRY_AT else 1):
            messages = [{"role": "system", "content": billing + system}, *history]
            usage = server.post(messages, reply, tools=[{"type": "function", "function": READ}])
            length = usage["prompt_tokens"]
            computed = length - usage["prompt_tokens_details"]["cached_tokens"]
            new = 0 if attempt else len(history[-1]["content"])
            print(f"turn {turn:2}: prompt {length}, added {new}, computed {computed}", flush=True)
            added, waited = (added + new, waited + computed) if turn else (0, 0)
        if not calls:
            server.post([{"role": "user", "content": prose(300)}], "</think>\n\nTITLE")
        function = {"name": "read", "arguments": json.dumps({"path": path})}
        said: Message = {"role": "assistant", "content": text}
        history += [
            said | ({"tool_calls": [{"id": "1", "type": "function", "function": function}]} if calls else {}),
            {"role": "tool" if calls else "user", "content": prose(letters.randrange(100, 900) if calls else 150)},
        ]
        server.rest()
    return added, waited, length


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--weft", default=str(Path(__file__).resolve().parents[1] / "build" / "scripted_server"))
    parser.add_argument("--llama", help="the path of llama-server, to measure it instead")
    parser.add_argument("--opening", type=int, default=25000)
    parser.add_argument("--no-idle", dest="idle", action="store_false", help="send each request at once")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        server = Server(args, Path(folder))
        try:
            added, waited, length = play(server, args.opening)
        finally:
            server.stop()
        print(f"the client added {added} tokens, and waited for {waited}: {waited / added:.2f} times as many")
        # Nothing is evicted or written twice at this size.
        print(f"{sum(file.stat().st_size for file in server.cache.glob('*.kv'))} bytes written for {length} tokens")


if __name__ == "__main__":
    main()
