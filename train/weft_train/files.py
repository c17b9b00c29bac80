"""Files appear whole or not at all."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def aside(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    yield partial
    partial.replace(path)


def write_json(path: Path, value: object, indent: int | None = 2) -> None:
    with aside(path) as partial:
        partial.write_text(json.dumps(value, indent=indent) + "\n", "utf-8")
