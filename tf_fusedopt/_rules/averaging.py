"""Moves the weights of a schedule-free rule between y, where they train, and the average x."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from tf_fusedopt._distribution.communicator import Communicator
from tf_fusedopt._ops.interface import Buffers
from tf_fusedopt._ops.views import Span, View
from tf_fusedopt._state.state import ReplicaState, State
from tf_fusedopt._step.constraints import Constraint, constrained

Gather = Callable[[Sequence[tf.Tensor]], tf.Tensor]  # Joins all replicas' pieces, given ours.
Constraints = Sequence[Constraint | None]  # One for each variable.


def z_of(slots: Mapping[str, tf.Tensor], weight: tf.Tensor) -> tf.Tensor:
    """Until its first gradient both slots are 0, and z is the weight."""
    z = slots["momentum"]
    return tf.where(tf.equal(z * z + slots["velocity"], 0), weight, z)


def share_z(state: State, communicator: Communicator) -> None:
    """Local updates leave each replica a z of its own. With their mean all get the same x."""
    for copies in zip(*(replica.buffers for replica in state.replicas), strict=True):
        if copies[0].slots:
            weights = [View(own).read_weight() for own in copies]
            gaps = [[z_of(_slots_of(own), y) - y] for own, y in zip(copies, weights, strict=True)]
            for own, y, (total,) in zip(copies, weights, communicator.sum(gaps), strict=True):
                own.slots["momentum"].assign(y + total / communicator.size, read_value=False)


def to_average(
    state: State, beta_1: float, gather: Gather, constraints: Constraints, keeps: bool
) -> None:
    state.training_weights.clear()
    for index, replica, y, slots in _whole(state, gather):
        if keeps:
            state.training_weights.setdefault(index, y.numpy())
        dtype = replica.buffers[index].weight.dtype
        _write(replica, index, constrained(_average(y, slots, beta_1), dtype, constraints[index]))


def to_training(state: State, beta_1: float, gather: Gather, constraints: Constraints) -> None:
    for index, replica, x, slots in _whole(state, gather):
        dtype, constraint = replica.buffers[index].weight.dtype, constraints[index]
        y = constrained(x + (z_of(slots, x) - x) * (1 - beta_1), dtype, constraint)
        if (kept := state.training_weights.get(index)) is not None and beta_1:
            # The way there and back rounds. Something else may have assigned the weight meanwhile.
            expected = constrained(_average(tf.constant(kept), slots, beta_1), dtype, constraint)
            y = tf.where(tf.cast(expected, dtype) == tf.cast(x, dtype), kept, y)
        _write(replica, index, y)
    state.training_weights.clear()


def _average(y: tf.Tensor, slots: Mapping[str, tf.Tensor], beta_1: float) -> tf.Tensor:
    return y + (z_of(slots, y) - y) * (1 - 1 / beta_1)


def _slots_of(buffers: Buffers) -> dict[str, tf.Tensor]:
    return {name: slot.read_value() for name, slot in buffers.slots.items()}


def _whole(
    state: State, gather: Gather
) -> Iterator[tuple[int, ReplicaState, tf.Tensor, dict[str, tf.Tensor]]]:
    """Each variable's index, and each replica with its weight and slots."""
    for index, first in enumerate(state.replicas[0].buffers):
        if first.slots:
            for replica in state.replicas:
                own = replica.buffers[index]
                yield index, replica, View(own).read_weight(), _slots_of(own)
        elif state.layout.sharding and state.replicas[0].pieces[index].slots:
            pieces = [replica.pieces[index] for replica in state.replicas]
            parts = {n: [each.slots[n].read_value() for each in pieces] for n in pieces[0].slots}
            parts["weight"] = [Span(each).read_weight() for each in pieces]
            whole = {n: tf.reshape(gather(each), first.weight.shape) for n, each in parts.items()}
            weight = whole.pop("weight")
            yield from ((index, replica, weight, whole) for replica in state.replicas)


def _write(replica: ReplicaState, index: int, weight: tf.Tensor) -> None:
    with tf.device(replica.buffers[index].device):
        View(replica.buffers[index]).write_weight(weight)
        if replica.pieces and (piece := replica.pieces[index]).master is not None:
            piece.master.assign(tf.reshape(weight, [-1])[slice(*piece.span or ())])
