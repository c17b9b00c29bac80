"""Reads a file of prompts: JSON Lines, a JSON array, or plain text with one to a line."""

import codecs
import json
from pathlib import Path

from .report import Refusal

Conversation = list[dict[str, str]]
TEXT_KEYS = ("prompt", "instruction", "question", "text")


def decode(path: Path) -> str:
    data = path.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise Refusal(f"{path} is not UTF-8 text; save the prompts as UTF-8, in JSON Lines or one to a line")
    return text.replace("\r\n", "\n")


def parse(text: str) -> object:
    """None unless it is JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def message_of(message: object, place: str) -> dict[str, str]:
    if not isinstance(message, dict) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
        raise Refusal(f'{place}: each message needs a "role" and a "content" that are strings')
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return {key: message[key].encode("utf-8", "replace").decode() for key in ("role", "content")}


def conversation_of(record: object, place: str) -> Conversation:
    if isinstance(record, dict):
        fields = record
        record = next((fields[key] for key in ("messages", *TEXT_KEYS) if key in fields), None)
        if isinstance(record, str) and "instruction" in fields and fields.get("input"):
            record += f"\n\n{fields['input']}"
    if isinstance(record, str):
        record = [{"role": "user", "content": record}]
    if not isinstance(record, list):
        keys = ", ".join(f'"{key}"' for key in TEXT_KEYS)
        raise Refusal(f'{place}: expected a JSON string, or an object with "messages" or one of {keys}')
    messages = [message_of(message, place) for message in record]
    while messages and messages[-1]["role"] == "assistant":  # the target writes its own answer
        messages.pop()
    return messages


def read_prompts(path: Path) -> list[Conversation]:
    """Leaves out blanks, and repeats: one would be both trained on and held out."""
    text = decode(path)
    lines = [(f"{path}, line {n}", line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    records: list[tuple[str, object]]
    if isinstance(whole := parse(text), list):
        records = [(f"{path}, item {n}", item) for n, item in enumerate(whole, 1)]
    elif path.suffix.lower() in (".json", ".jsonl", ".ndjson") or (lines and isinstance(parse(lines[0][1]), dict)):
        records = [(place, parse(line)) for place, line in lines]
    else:
        records = list(lines)
    conversations = (conversation_of(record, place) for place, record in records)
    distinct = {json.dumps(c): c for c in conversations if c and c[-1]["content"].strip()}
    if len(distinct) < 2:
        raise Refusal(
            f"{path} has too few prompts ({len(distinct)}); give at least 2, and thousands for a good drafter"
        )
    return list(distinct.values())
