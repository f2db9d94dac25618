"""Writes scalars to TensorBoard's event files. Unlike `tf.summary.scalar`, it needs no package."""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow as tf


class EventFile:
    def __init__(self, folder: str) -> None:
        self._writer = tf.summary.create_file_writer(folder)

    def write(self, scalars: Mapping[str, float], step: int) -> None:
        summary = tf.compat.v1.Summary()
        for tag, value in scalars.items():
            summary.value.add(tag=tag, simple_value=value)
        # Keras's `TensorBoard` callback may have switched recording off for this step.
        with self._writer.as_default(), tf.summary.record_if(True):
            tf.summary.experimental.write_raw_pb(summary.SerializeToString(), step)

    def flush(self) -> None:
        self._writer.flush()
