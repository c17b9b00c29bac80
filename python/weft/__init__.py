"""Run an open language model on this machine.

with weft.Model("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
    for text in model.chat([{"role": "user", "content": "Explain mmap"}]):
        print(text, end="")
"""

import contextlib
import ctypes
import json
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import byref, sizeof
from dataclasses import asdict, dataclass
from typing import Any

from ._library import Fault, GenerateOptions, LoadOptions, LogitsFunction, Tokens, Update, library

__all__ = ["Error", "Model", "Sampling"]
__version__: str = library.weft_version().decode()
_MARKERS, _START = 1, 2


class Error(Exception):
    """`code` is a weft_status of weft.h."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(code, message)  # both, so that it can be pickled
        self.code = code

    def __str__(self) -> str:
        return str(self.args[1])


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """None leaves the model's own recommendation."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] = ()
    schema: Mapping[str, Any] | None = None


def _call(function: Callable[..., Any], *arguments: object) -> Any:
    fault = Fault()
    if result := function(*arguments, byref(fault)):
        return result
    raise Error(fault.code, fault.message.decode(errors="replace"))


def _tokens_from(function: Callable[..., Any], *arguments: object) -> list[int]:
    tokens, count = Tokens(), ctypes.c_size_t()
    _call(function, *arguments, byref(tokens), byref(count))
    ids: list[int] = tokens[: count.value] if count.value else []
    library.weft_free(tokens)
    return ids


class Model:
    """A Hugging Face name, a folder or a GGUF file, with the `weft` command's options. Threads may share it."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        *,
        quant: str = "q4",
        device: str = "auto",
        draft: str = "auto",
        kv: str = "f16",
        threads: int = 0,
        context: int = 0,
        memory: int = 0,
        cache_dir: str | os.PathLike[str] | None = None,
        steer: str | None = None,
    ) -> None:
        self._lock, self._users, self._closed = threading.RLock(), 0, True
        texts = {"quant": quant, "device": device, "draft": draft, "kv": kv, "cache_dir": cache_dir, "steer": steer}
        encoded = {key: os.fsencode(text) for key, text in texts.items() if text}
        options = LoadOptions(size=sizeof(LoadOptions), threads=threads, context=context, memory=memory, **encoded)
        self._handle: int = _call(library.weft_model_load, os.fsencode(name), byref(options))
        self._closed = False

    def close(self) -> None:
        """Frees the model as soon as no reply is under way."""
        with self._lock:
            if not self._closed and not self._users:
                library.weft_model_free(self._handle)
            self._closed = True

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[int]:
        with self._lock:
            if self._closed:
                raise ValueError("the model is closed")
            self._users += 1
        try:
            yield self._handle
        finally:
            with self._lock:
                self._users -= 1
                if self._closed and not self._users:
                    library.weft_model_free(self._handle)

    def tokenize(self, text: str, *, markers: bool = False) -> list[int]:
        """With `markers`, text such as <|im_end|> is that control token: never for text that others wrote."""
        data = text.encode()
        with self._in_use() as model:
            return _tokens_from(library.weft_tokenize, model, data, len(data), _START | _MARKERS * markers)

    def stream(self, prompt: str | Sequence[int], sampling: Sampling | None = None) -> Iterator[str]:
        """Continues a text or its tokens, with no chat template."""
        return self._generate(prompt, sampling)

    def chat(
        self, messages: Sequence[Mapping[str, Any]], sampling: Sampling | None = None, *, think: bool | None = None
    ) -> Iterator[str]:
        """The assistant's answer, piece by piece, without its reasoning."""
        chat = _call(library.weft_chat_new)
        try:
            for message in messages:
                data = json.dumps(dict(message)).encode()
                _call(library.weft_chat_add_json, chat, data, len(data))
            if think is not None:
                library.weft_chat_set_thinking(chat, think)
            with self._in_use() as model:
                prompt = _tokens_from(library.weft_chat_prompt, model, chat)
        finally:
            library.weft_chat_free(chat)
        return self._generate(prompt, sampling, separate_reasoning=True)

    def logits(self, prompt: str | Sequence[int]) -> list[float]:
        """Of the token after the prompt, by id."""
        row: list[float] = []
        keep = LogitsFunction(lambda _user, logits, count, *_: row.extend(logits[:count]))
        list(self._generate(prompt, Sampling(max_tokens=1), adjust_logits=keep))
        return row

    def _generate(self, prompt: str | Sequence[int], sampling: Sampling | None, **more: object) -> Iterator[str]:
        tokens = self.tokenize(prompt) if isinstance(prompt, str) else prompt
        given = {key: value for key, value in asdict(sampling or Sampling()).items() if value is not None}
        stops = [text.encode() for text in ([given["stop"]] if isinstance(given["stop"], str) else given["stop"])]
        given |= {"stop": (ctypes.c_char_p * len(stops))(*stops), "n_stop": len(stops)} | more
        if "schema" in given:
            given["schema"] = json.dumps(given["schema"]).encode()
        with self._in_use() as model:
            options, update = GenerateOptions(size=sizeof(GenerateOptions)), Update(size=sizeof(Update))
            library.weft_generate_defaults(model, byref(options))
            for key, value in given.items():
                setattr(options, key, value)
            ids = (ctypes.c_int32 * len(tokens))(*tokens)
            request = _call(library.weft_submit, model, ids, len(ids), byref(options))
            try:
                while not update.finish:
                    _call(library.weft_poll, request, byref(update))
                    if update.text_length:
                        yield ctypes.string_at(update.text, update.text_length).decode()
            finally:
                library.weft_request_free(request)
