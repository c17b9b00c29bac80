"""What the trainer tells its user."""

import sys
import time


class Refusal(Exception):
    """Bad input. The message names the cause and the cure."""


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Every:
    """due() is true once in so many seconds."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.last = seconds, time.monotonic()

    def due(self) -> bool:
        if time.monotonic() - self.last < self.seconds:
            return False
        self.last = time.monotonic()
        return True
