#!/usr/bin/env python3
"""Compare OpenAI-style servers under the same conditions. Needs only Python's standard library.

    bench/compare.py weft=http://127.0.0.1:8000 llama.cpp=http://127.0.0.1:8080 --svg chart.svg

After a warm-up, the servers take turns on each prompt, one request at a time and greedily. Each request begins with
a new number, which defeats prompt caches. Tokens are counted by the server's `usage`, and timed here.
"""

import argparse
import html
import http.client
import json
import random
import statistics
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

FIGURES = {"first_token_ms": "First token, ms", "prefill_tok_s": "Prefill, tok/s", "decode_tok_s": "Decode, tok/s"}
TEMPLATE_TOKENS = 16  # what precedes the number may be cached
SECONDS_OF_SILENCE = 600
COLOURS = "#5b9bd5", "#ed9b55", "#70b670", "#b58ad0", "#999999", "#d9707a"

Prompt = dict[str, Any]
Spread = dict[str, float]
Summary = dict[str, dict[str, Spread | None]]


class Failure(Exception):
    pass


@dataclass
class Sample:
    round: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    first_s: float  # from the request to the first text
    rest_s: float  # from there to the last
    text: str


@dataclass
class Server:
    name: str
    url: str
    key: str | None
    model: str | None

    def lines(self, route: str, body: object = None) -> Iterator[bytes]:
        data = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(self.url + route, data, {"Content-Type": "application/json"})
            if self.key:
                request.add_unredirected_header("Authorization", f"Bearer {self.key}")
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # a proxy would be timed too
            with direct.open(request, timeout=SECONDS_OF_SILENCE) as response:
                yield from response
        except urllib.error.HTTPError as error:
            said = " ".join(error.read(300).decode(errors="replace").split())
            raise Failure(f"{self.name} answered {error.code} at {route}: {said}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise Failure(f"{self.name}: no answer from {self.url} ({error}); is it running?") from None

    def find_model(self) -> None:
        try:
            self.model = self.model or json.loads(b"".join(self.lines("/models")))["data"][0]["id"]
        except (ValueError, LookupError, TypeError):
            raise Failure(f"{self.name} lists no model; name one with --model {self.name}=ID") from None

    def ask(self, prompt: Prompt, round_number: int) -> Sample:
        body = {"model": self.model, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        times: list[float] = []
        text, start = "", time.perf_counter()
        usage: dict[str, Any] = {}
        try:
            for line in self.lines("/chat/completions", body | prompt):
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                now, event = time.perf_counter(), json.loads(line[5:])
                if event.get("error"):
                    raise Failure(f"{self.name} failed: {event['error']}")
                usage = event.get("usage") or usage
                delta = (event.get("choices") or [{}])[0].get("delta") or {}
                if new := "".join(delta.get(key) or "" for key in ("reasoning_content", "reasoning", "content")):
                    text += new
                    times.append(now)
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
            counts = int(usage["prompt_tokens"]), int(cached), int(usage["completion_tokens"])
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Failure(
                f"{self.name} sent no stream of events with `usage`, so its tokens cannot be counted"
            ) from None
        times = times or [time.perf_counter()]
        return Sample(round_number, *counts, times[0] - start, times[-1] - times[0], text)


def read_prompts(path: Path, max_tokens: int | None) -> list[Prompt]:
    """A line is a JSON object with `messages` and perhaps `max_tokens`, or plain text."""
    data, prompts = path.read_bytes(), []
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line:
            continue
        try:
            given = json.loads(line) if line[0] == "{" else {"messages": [{"role": "user", "content": line}]}
            if not isinstance(given["messages"][0]["content"], str):
                raise TypeError
        except (ValueError, LookupError, TypeError):
            raise Failure(f'{path}, line {number}: give plain text, or an object with "messages" of text') from None
        prompts.append({"messages": given["messages"], "max_tokens": max_tokens or given.get("max_tokens", 128)})
    if not prompts:
        raise Failure(f"{path} has no prompts")
    return prompts


def made_new(prompt: Prompt) -> Prompt:
    mark, (first, *rest) = f"{random.randrange(10**8, 10**9)} is this request's number.", prompt["messages"]
    if first.get("role") == "system":
        return prompt | {"messages": [first | {"content": f"{mark}\n{first['content']}"}, *rest]}
    return prompt | {"messages": [{"role": "system", "content": mark}, first, *rest]}


def measure(servers: list[Server], prompts: list[Prompt], rounds: int) -> dict[str, list[Sample]]:
    samples: dict[str, list[Sample]] = {server.name: [] for server in servers}
    for server in servers:
        server.find_model()
        server.ask(made_new(prompts[0]), 0)
    for round_number in range(rounds):
        print(f"round {round_number + 1} of {rounds}", file=sys.stderr)
        for i, prompt in enumerate(map(made_new, prompts)):
            first = (round_number + i) % len(servers)
            for server in servers[first:] + servers[:first]:
                samples[server.name].append(server.ask(prompt, round_number))
    return samples


def figures_of(samples: list[Sample]) -> dict[str, float]:
    waited, streamed = sum(s.first_s for s in samples), [s for s in samples if s.rest_s]
    figures = {
        "first_token_ms": 1e3 * waited / len(samples),
        "prefill_tok_s": sum(s.prompt_tokens - s.cached_tokens for s in samples) / waited,
    }
    if streamed:
        figures["decode_tok_s"] = sum(s.completion_tokens - 1 for s in streamed) / sum(s.rest_s for s in streamed)
    return figures


def summarise(samples: list[Sample]) -> dict[str, Spread | None]:
    rounds = [figures_of([s for s in samples if s.round == number]) for number in range(samples[-1].round + 1)]
    values = {key: [figures[key] for figures in rounds if key in figures] for key in FIGURES}
    return {
        k: {"median": statistics.median(v), "low": min(v), "high": max(v)} if v else None for k, v in values.items()
    }


def find_differences(samples: dict[str, list[Sample]]) -> Iterator[str]:
    base_name, base = next(iter(samples.items()))
    for name, own in samples.items():
        if any(s.cached_tokens > TEMPLATE_TOKENS for s in own):
            yield f"{name} took part of a prompt from its cache, which shortens its time to the first token"
        if any(s.completion_tokens > 1 and not s.rest_s for s in own):
            yield f"{name} sent whole replies at once; they count as prefill, and give no decode speed"
        if any(a.prompt_tokens != b.prompt_tokens for a, b in zip(own, base, strict=True)):
            yield f"{name} and {base_name} count the prompts differently: are the model and the template the same?"
        written, base_written = (sum(s.completion_tokens for s in each) for each in (own, base))
        if abs(written - base_written) > base_written / 10:
            yield f"{name} wrote {written} tokens and {base_name} {base_written}, so they worked at different depths"
        if unlike := sum(a.text != b.text for a, b in zip(own, base, strict=True)):
            yield f"{unlike} of {name}'s {len(own)} replies differ from {base_name}'s, as with other weights"


def cell(spread: Spread | None) -> str:
    if not spread:
        return "not measured"
    return ("{median:.1f}" + " ({low:.1f} to {high:.1f})" * (spread["low"] < spread["high"])).format_map(spread)


def table(summary: Summary) -> str:
    rows = [["Median of rounds (range)", *FIGURES.values()], ["---"] * (1 + len(FIGURES))]
    rows += [[name, *map(cell, figures.values())] for name, figures in summary.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def chart(summary: Summary) -> str:
    left, reach, y, parts = 20 + 8 * max(map(len, summary)), 360, 4, []
    for key, title in FIGURES.items():
        y, better = y + 30, "lower" if key.endswith("_ms") else "higher"
        parts.append(f'<text x="10" y="{y}" font-weight="bold">{title} ({better} is better)</text>')
        scale = reach / max([1e-9, *(spread["high"] for figures in summary.values() if (spread := figures[key]))])
        for i, (name, figures) in enumerate(summary.items()):
            y += 24
            parts.append(f'<text x="10" y="{y}">{html.escape(name)}</text>')
            middle, low, high = (scale * (figures[key] or {}).get(part, 0) for part in ("median", "low", "high"))
            colour = COLOURS[i % len(COLOURS)]
            parts.append(f'<rect x="{left}" y="{y - 14}" width="{middle:.1f}" height="18" fill="{colour}"/>')
            parts.append(f'<path d="M{left + low:.1f} {y - 5}H{left + high:.1f}" stroke="black"/>')
            parts.append(f'<text x="{left + high + 8:.1f}" y="{y}">{cell(figures[key])}</text>')
    size = f'width="{left + reach + 220}" height="{y + 20}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([start, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def named(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name or not value:
        raise argparse.ArgumentTypeError(f"write NAME=VALUE, not {text!r}")
    return name, value


def parse_options() -> tuple[argparse.Namespace, list[Server]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("servers", nargs="+", type=named, metavar="NAME=URL")
    add("--prompts", type=Path, default=Path(__file__).with_name("prompts.jsonl"), metavar="FILE")
    add("--rounds", type=int, default=3, help="times through the prompts (3)")
    add("--max-tokens", type=int, help="in place of each prompt's own limit, or 128")
    add("--model", type=named, action="append", default=[], metavar="NAME=ID", help="by default the first it lists")
    add("--api-key", type=named, action="append", default=[], metavar="NAME=KEY")
    add("--json", type=Path, metavar="FILE", help="write the figures, the warnings and every sample")
    add("--svg", type=Path, metavar="FILE", help="write a chart")
    options = parser.parse_args()
    urls, keys, models = dict(options.servers), dict(options.api_key), dict(options.model)
    if len(urls) < len(options.servers) or not {*keys, *models} <= {*urls}:
        parser.error("give each server a name of its own, and use those names in --model and --api-key")
    if options.rounds < 1 or (options.max_tokens is not None and options.max_tokens < 2):
        parser.error("--rounds must be at least 1, and --max-tokens at least 2")
    if not all(url.startswith(("http://", "https://")) for url in urls.values()):
        parser.error("a URL begins with http:// or https://")
    roots = {name: url.rstrip("/").removesuffix("/v1") + "/v1" for name, url in urls.items()}
    return options, [Server(name, root, keys.get(name), models.get(name)) for name, root in roots.items()]


def main() -> None:
    options, servers = parse_options()
    try:
        samples = measure(servers, read_prompts(options.prompts, options.max_tokens), options.rounds)
        summary, warnings = {name: summarise(own) for name, own in samples.items()}, list(find_differences(samples))
        print(table(summary))
        for warning in warnings:
            print(f"warning: {warning}", file=sys.stderr)
        if options.json:
            listed = {name: [asdict(sample) for sample in own] for name, own in samples.items()}
            options.json.write_text(json.dumps({"figures": summary, "warnings": warnings, "samples": listed}) + "\n")
        if options.svg:
            options.svg.write_text(chart(summary), "utf-8")
    except UnicodeDecodeError:
        sys.exit(f"compare.py: {options.prompts} is not UTF-8 or UTF-16; convert it")
    except (Failure, OSError) as failure:
        sys.exit(f"compare.py: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
