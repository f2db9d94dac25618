"""Moves the weights of a schedule-free rule between y, where they train, and the average x."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from tf_fusedopt._ops.views import Span, View
from tf_fusedopt._state.state import State

Gather = Callable[[Sequence[tf.Tensor]], tf.Tensor]  # Joins all replicas' pieces, given ours.


def z_of(slots: Mapping[str, tf.Tensor], weight: tf.Tensor) -> tf.Tensor:
    """Until its first gradient both slots are 0, and z is the weight."""
    z = slots["momentum"]
    return tf.where(tf.equal(z * z + slots["velocity"], 0), weight, z)


def to_average(state: State, beta_1: float, gather: Gather, keeps: bool) -> None:
    state.training_weights.clear()
    for index, y, slots in _whole(state, gather):
        if keeps:
            state.training_weights[index] = y.numpy()
        _write(state, index, _average(y, slots, beta_1))


def to_training(state: State, beta_1: float, gather: Gather) -> None:
    for index, x, slots in _whole(state, gather):
        y = x + (z_of(slots, x) - x) * (1 - beta_1)
        if (kept := state.training_weights.pop(index, None)) is not None and beta_1:
            # The way there and back rounds. Something else may have assigned the weight meanwhile.
            dtype = state.replicas[0].buffers[index].weight.dtype
            same = tf.cast(_average(tf.constant(kept), slots, beta_1), dtype) == tf.cast(x, dtype)
            y = tf.where(same, kept, y)
        _write(state, index, y)


def _average(y: tf.Tensor, slots: Mapping[str, tf.Tensor], beta_1: float) -> tf.Tensor:
    return y + (z_of(slots, y) - y) * (1 - 1 / beta_1)


def _whole(state: State, gather: Gather) -> Iterator[tuple[int, tf.Tensor, dict[str, tf.Tensor]]]:
    """Each variable's index, weight and slots."""
    for index, own in enumerate(state.replicas[0].buffers):
        if own.slots:
            yield index, View(own).read_weight(), {n: s.read_value() for n, s in own.slots.items()}
        elif state.layout.sharding and state.replicas[0].pieces[index].slots:
            pieces = [replica.pieces[index] for replica in state.replicas]
            parts = {n: [each.slots[n].read_value() for each in pieces] for n in pieces[0].slots}
            parts["weight"] = [Span(each).read_weight() for each in pieces]
            whole = {n: tf.reshape(gather(each), own.weight.shape) for n, each in parts.items()}
            yield index, whole.pop("weight"), whole


def _write(state: State, index: int, weight: tf.Tensor) -> None:
    for replica in state.replicas:
        with tf.device(replica.buffers[index].device):
            View(replica.buffers[index]).write_weight(weight)
            if replica.pieces and (piece := replica.pieces[index]).master is not None:
                piece.master.assign(tf.reshape(weight, [-1])[slice(*piece.span or ())])
