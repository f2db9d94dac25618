"""Runs a fused optimizer's `apply` and `synchronize`.

A call of `apply` becomes a `Plan`, with the settings that all replicas share, and a `Request`, with
one replica's gradients and hyperparameters. Both go to the exchange, which communicates between the
replicas and runs the update. An `Engine` is the object inside the optimizer that holds its state,
and a communicator runs the collectives, like a process group.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_fusedopt import _contexts
from tf_fusedopt._backends.interface import Source
from tf_fusedopt._compat import keras_internals, tf_internals
from tf_fusedopt._core import hyperparameters, planning, summary
from tf_fusedopt._core.engine import Engine
from tf_fusedopt._distributed import first_step
from tf_fusedopt._distributed.exchanges import driver
from tf_fusedopt._distributed.exchanges.collectives import LocalReplicas
from tf_fusedopt._graph import optimizer_in_backward
from tf_fusedopt._state.layout import LOCAL_UPDATES
from tf_fusedopt._state.state import ReplicaState
from tf_fusedopt._state.variables import value_of
from tf_fusedopt._step import deferred_apply
from tf_fusedopt._step.gradients import densified
from tf_fusedopt._step.intake import for_another_graph, take_gradients
from tf_fusedopt._step.loss_scale import DynamicLossScale
from tf_fusedopt._step.plan import Plan
from tf_fusedopt._step.replica import Replica, Request


@tf_internals.unchecked_numerics()
def apply(
    engine: Engine,
    grads: Sequence[Any],
    variables: Iterable[Any] | None,
    count: Any,
    loss_scale: DynamicLossScale | None = None,
) -> None:
    """Takes one step. `count` is the number of tokens that the loss was averaged over, if known."""
    if len(grads) == 0:
        return
    communicator = engine.communicator
    communicator.require_context()
    count = engine.token_counts.resolve(count)
    _bring_state_up_to_date(engine)
    indices = _indices_for(engine, grads, variables)
    for selector in engine.groups.selectors:
        selector.warn_of_lost()
    built, exchange = engine.require_built(), engine.algorithm.exchange()
    trained = [built.variables[index] for index in indices]

    if deferred := deferred_apply.current(communicator.size):
        # XLA cannot run collectives, so this call is recorded and made after the compiled part.
        built.settings = engine.plan(communicator, loss_scale).settings
        call_inputs = [*for_another_graph(grads, trained, deferred.will_write()), count]
        deferred.add(
            lambda inputs: apply(engine, inputs[:-1], trained, inputs[-1], loss_scale),
            call_inputs,
            trained,
        )
        return

    indexed_grads = list(zip(indices, grads, strict=True))
    engine.settle_formats(dict(indexed_grads))
    if not driver.is_idle(exchange, communicator):
        first_step.require_distributable(communicator, engine.optimizer, built.variables)
    details = functools.partial(details_of, engine)
    first_step.begin_step(communicator, engine.optimizer, grads, trained, details)
    under_xla = tf_internals.is_under_xla()
    if under_xla != built.under_xla:
        built.choices = planning.choices_for(
            engine.config, built.layout, built.variables, under_xla
        )
        built.under_xla = under_xla

    plan = engine.plan(communicator, loss_scale)
    request = _request(engine, plan, engine.state.replicas[communicator.position()])
    request.token_count = count if engine.takes_token_count else None
    _add_gradients(engine, plan, request, indexed_grads)
    built.traced |= not tf.executing_eagerly()
    built.sparse.update(grad.index for grad in request.gradients if grad.source == Source.SPARSE)
    built.regularizer_status |= summary.regularizer_status(request.gradients, built.variables)
    built.settings = plan.settings
    built.skips_alone = exchange.has_replica_weights and not plan.may_overflow
    step = functools.partial(driver.run_step, plan, exchange, communicator)
    with _contexts.uninterrupted():
        # A strategy runs `step` on another thread, which needs `unchecked_numerics` again.
        communicator.merge_call(tf_internals.unchecked_numerics()(step), request)


def details_of(engine: Engine) -> first_step.Details:
    """The settings that the processes compare at the first step, to check that they agree."""
    built, exchange = engine.require_built(), engine.algorithm.exchange()
    return first_step.Details(
        arguments=engine.config.values.items(),
        choices=built.choices,
        with_8_bit_slots=engine.state.with_8_bit_slots(),
        exchange=engine.config["exchange"],
        step_count_matters=exchange.reads_step_count or built.layout.sharding is not None,
    )


def _bring_state_up_to_date(engine: Engine) -> None:
    is_eager_on_one_replica = tf.executing_eagerly() and engine.strategy.num_replicas_in_sync == 1
    if engine.eval_weights and is_eager_on_one_replica:
        engine.eval_weights.leave()
    engine.restore.settle()
    engine.weight_tracker.follow()


def _indices_for(
    engine: Engine, grads: Sequence[Any], variables: Iterable[Any] | None
) -> list[int]:
    if variables is None and engine.built is None:
        raise ValueError("Pass the variables to `apply`, or call `build(variables)` first.")
    listed = engine.require_built().variables if variables is None else list(variables)
    if len(grads) != len(listed):
        raise ValueError(f"Got {len(grads)} gradients for {len(listed)} variables.")
    engine.optimizer.build(listed)
    return list(map(engine.index_of, listed))


def _request(engine: Engine, plan: Plan, state: ReplicaState) -> Request:
    learning_rate = hyperparameters.scalar_from(
        "learning_rate", engine.optimizer.learning_rate, None
    )
    names, stored = engine.require_built().hyperparameter_names, state[hyperparameters.ROLE]
    with tf.device(state.device):
        values = hyperparameters.read(
            engine.hyperparameters(), names, stored, engine.base.micro_step
        )
    return Request(state, plan.treated(state.parameters), learning_rate, values)


def _add_gradients(
    engine: Engine, plan: Plan, request: Request, indexed_grads: Sequence[tuple[int, Any]]
) -> None:
    built, parameters, checks = engine.require_built(), request.parameters, request.checks
    accumulates = plan.settings.accumulation_steps > 1
    gradients = take_gradients(indexed_grads, built.variables, parameters, checks, accumulates)
    if engine.communicator.sparse_as_dense:
        gradients = [densified(grad, parameters[grad.index], checks) for grad in gradients]
    if optimizer_in_backward.is_large(parameters, gradients):
        # A large step updates buckets of variables during the backward pass. A check that is a
        # tensor already lies on its gradient's path, and waiting for it here would delay every
        # bucket until the last gradient is ready.
        request.checks = [check for check in checks if isinstance(check, tf.Operation)]
    if built.under_xla and plan.settings.needs_global_norm and not accumulates:
        # Large CPU gradients go into variables, so that XLA reuses their memory in every step.
        built.resident.keep(parameters, gradients)
    request.gradients = gradients


def synchronize(engine: Engine) -> None:
    """Makes the replicas' weights alike now, if the exchange lets them differ."""
    if (built := engine.built) is None or not built.layout.has_replica_weights:
        return
    if tf.distribute.has_strategy() and (replica := tf.distribute.get_replica_context()):
        replica.merge_call(lambda _: synchronize(engine))
    elif not tf.executing_eagerly():
        _synchronize(engine)
    elif value_of(engine.state[LOCAL_UPDATES.name]) > 0:
        if engine.eval_weights:
            engine.eval_weights.leave()  # The training weights are what is exchanged.
        engine.weight_tracker.follow()
        # A `tf.function` is not interrupted halfway. It is used only once a step has been traced,
        # because until then the arguments may still change in ways that its trace would miss.
        if built.traced and built.synchronize is None:
            built.synchronize = tf.function(lambda: _synchronize(engine), autograph=False)
        with _contexts.uninterrupted():
            if built.synchronize:
                built.synchronize()
            else:
                _synchronize(engine)


@tf_internals.unchecked_numerics()
def _synchronize(engine: Engine) -> None:
    plan = engine.plan(engine.communicator)
    with keras_internals.in_strategy_of(engine.optimizer):
        replicas = [Replica(plan, _request(engine, plan, state)) for state in engine.state.replicas]
        engine.algorithm.exchange().synchronize(LocalReplicas(engine.communicator, replicas))


def use_eval_weights(engine: Engine) -> None:
    """Synchronizes the replicas, and switches a schedule-free model to its evaluation weights."""
    synchronize(engine)
    if engine.eval_weights:
        engine.eval_weights.enter(saves_training_weights=False)
