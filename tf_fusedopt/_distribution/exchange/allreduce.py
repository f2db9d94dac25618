"""The ordinary exchange: a sum of the gradients."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from tf_fusedopt._distribution.communicator import Communicator
from tf_fusedopt._distribution.exchange import local
from tf_fusedopt._distribution.exchange.protocol import Exchange, Stages
from tf_fusedopt._distribution.exchange.reduction import (
    Sender,
    reduce_gradients,
    sender_of,
    step_after,
)
from tf_fusedopt._ops.rule import Rule
from tf_fusedopt._step.calls import with_rule
from tf_fusedopt._step.replica import Replica


@dataclass(frozen=True)
class AllReduce(Exchange):
    is_plain = True

    def stages(self, communicator: Communicator, replicas: Sequence[Replica]) -> Stages:
        if communicator.size > 1:
            return {0: functools.partial(self._run, communicator, replicas)}
        (replica,) = replicas
        step, gradients = replica.on_accumulators(replica.step), replica.gradients()
        return {0: lambda: replica.finish(step, gradients, replica.update(step, gradients))}

    def _run(self, communicator: Communicator, replicas: Sequence[Replica]) -> None:
        senders = [sender_of(replica, replica.drain(replica.gradients())) for replica in replicas]
        for replica, sender in zip(replicas, senders, strict=True):
            sender.extras.update(local.share_of_norm(communicator, replica, sender.gradients))
        reduce_and_update(communicator, replicas, senders)


def reduce_and_update(
    communicator: Communicator,
    replicas: Sequence[Replica],
    senders: Sequence[Sender],
    rule: Rule | None = None,
    at_once: bool = False,
) -> None:
    """`rule` takes the place of the plan's."""
    results = reduce_gradients(communicator, senders, replicas[0].plan.overwritten, at_once)
    for replica, reduced in zip(replicas, results, strict=True):
        with tf.device(replica.state.device), tf.control_dependencies(reduced.checks):
            replica.state["bytes_sent"].assign(reduced.bytes_sent, read_value=False)
            step = with_rule(step_after(replica, reduced), rule)
            total = local.square_sum(communicator, replica, step, reduced.gradients, reduced.extras)
            replica.finish(step, reduced.gradients, replica.update(step, reduced.gradients, total))
