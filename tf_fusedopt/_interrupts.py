"""Lets Ctrl-C wait for work that must not be left half done."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator

import tensorflow as tf


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """For several eager ops. Python already waits for one op, and so for a traced function."""
    is_main = threading.current_thread() is threading.main_thread()  # Only it gets signals.
    if not (is_main and tf.executing_eagerly() and callable(signal.getsignal(signal.SIGINT))):
        yield
        return
    received: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            signal.raise_signal(signal.SIGINT)
