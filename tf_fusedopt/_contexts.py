"""Context managers that change something for a while."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import tensorflow as tf


@contextlib.contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """Sets a context variable, to pass a value through Keras or TensorFlow to our own code."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def overridden(target: Any, **attributes: Any) -> Iterator[None]:
    """Gives one object other attributes for a while, unseen by Keras's tracking."""
    present = vars(target)
    before = {name: present[name] for name in present.keys() & attributes.keys()}
    present.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del present[name]
        present.update(before)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Defers Ctrl-C until the block ends. Python already does so within one op or function."""
    # Only the main thread receives signals.
    is_main = threading.current_thread() is threading.main_thread()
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
