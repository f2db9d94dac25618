"""The base class for all-reduces that compress the gradients, with error feedback.

Error feedback is what compression has lost so far. It is added to the next gradient.

The class decides which gradients are compressed, skips an overflow on all replicas together, sums
the other gradients and runs the update. A subclass implements `sum`, and knows nothing of the
optimizer.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from tf_fusedopt._backends import compression, native, portable_shards, wire_format
from tf_fusedopt._backends.interface import Clip, Gradient, Parameter, Source, Step
from tf_fusedopt._backends.views import compute_dtype
from tf_fusedopt._distributed.exchanges.base import Exchange, is_matrix, require_listed_once
from tf_fusedopt._distributed.exchanges.collectives import Overflow, Peers, Program
from tf_fusedopt._state.specs import Merge, Placement, Saved, StateSpec
from tf_fusedopt._state.variables import backing, is_overwritten
from tf_fusedopt._step.gradients import densified
from tf_fusedopt._step.plan import Plan
from tf_fusedopt._step.replica import Replica

_ERROR_FEEDBACK = "gradient_residual"
# A replica's gradient counts as an overflow from this squared norm on, so no sum can overflow.
_MAX_SQUARE_SUM = 2.0**200
# Scales numbers up to `_MAX_SQUARE_SUM` into the range of float32, in which they are sent.
_SQUARES_SHRINK = 2.0**-90


@dataclass(frozen=True)
class Bucket:
    """What one replica has to compress.

    Attributes:
        errors: One record for each variable. Its `weight` is the variable's error feedback, and its
            `gradient.values` is the dense gradient, or None for zeros.
        step: The step's settings, to pass to the ops of `_backends/compression.py`.
        square_sum: 0, or NaN if the update is skipped. Those ops take it as the squared norm.
    """

    errors: Sequence[Parameter]
    step: Step
    square_sum: tf.Tensor

    def scale_of(self, error: Parameter) -> tf.Tensor:
        """A gradient times this is at the scale of its error feedback, whatever the loss scale."""
        return tf.cast(self.step.scales[error.index, 0] / self.step.divisor, tf.float32)

    def takes_part(self, error: Parameter) -> tf.Tensor | None:
        """Whether the variable is updated (None: always). If not, keep its error feedback."""
        return self.step.takes_part(error, self.square_sum)


@dataclass(frozen=True)
class CompressedAllReduce(Exchange):
    has_replica_state = True

    def sum(self, bucket: Bucket, peers: Peers) -> Program[list[tf.Tensor]]:
        """Returns the replicas' sum of each gradient, with the same bits on all of them."""
        raise NotImplementedError

    def describe_compression(self) -> str:
        return "compressed"

    def state_specs(
        self, specs: Iterable[StateSpec], variables: Sequence[Any]
    ) -> Iterator[StateSpec]:
        yield from specs
        for index, variable in enumerate(variables):
            weight = backing(variable)
            # An embedding table with lazy (row-wise) updates gets error feedback too: only its
            # gradients will tell whether it is tied to another layer, and so dense.
            is_float32 = compute_dtype(weight) == tf.float32
            if is_matrix(weight) and is_float32 and not is_overwritten(variable):
                yield StateSpec(
                    _ERROR_FEEDBACK,
                    index,
                    placement=Placement.REPLICA,
                    merge=Merge.MEAN,
                    saved=Saved.IN_LISTS,
                    is_error_feedback=True,
                    in_flat_buffer=True,
                )

    def describe(self, plan: Plan, parameter: Parameter, replicas: int) -> str:
        if _is_compressed(plan, parameter, is_sparse=parameter.index in plan.sparse):
            return self.describe_compression()
        return super().describe(plan, parameter, replicas)

    def update(self, replica: Replica, peers: Peers) -> Program[None]:
        gradients = replica.drain(replica.gradients())
        indices = _compressed_among(replica, (yield from peers.share_locally(gradients)))
        gradients, errors, checks = _prepared(replica, gradients, indices)

        overflow, excess = _measured(replica, gradients, errors, peers.size)
        # A compressed gradient sends only its regularizer's factors in the plain all-reduce.
        uncompressed = [
            Gradient(gradient.index, Source.ZERO, penalty=gradient.penalty)
            if gradient.index in indices
            else gradient
            for gradient in gradients
        ]
        extras = (overflow.as_extra() if overflow else {}) | excess
        summed = yield from peers.all_reduce(uncompressed, extras, pattern=list(indices))

        with tf.control_dependencies(checks):
            zero_or_nan = tf.constant(0, tf.float64)
            if overflow:
                (zero_or_nan,) = overflow.unless_any(summed, zero_or_nan)
            scales = _error_scales(replica, indices, summed.extras.get("excess"))
        step = replace(replica.as_whole_batch(peers.size), active=summed.step.active, scales=scales)
        sums = (yield from self.sum(Bucket(errors, step, zero_or_nan), peers)) if errors else []

        by_index = dict(zip(indices, sums, strict=True))
        gradients = [
            replace(gradient, source=Source.DENSE, values=by_index[gradient.index])
            if gradient.index in by_index
            else gradient
            for gradient in summed.gradients
        ]
        step, square_sum = replica.monitor(summed.step, gradients), None
        if overflow and gradients:
            square_sum = replica.measure(step, gradients) + zero_or_nan
        replica.finish(step, gradients, replica.update(step, gradients, square_sum))


def _is_compressed(plan: Plan, parameter: Parameter, is_sparse: bool) -> bool:
    return _ERROR_FEEDBACK in parameter.exchange_state and not (plan.lazy and is_sparse)


def _compressed_among(replica: Replica, by_replica: Sequence[Sequence[Gradient]]) -> dict[int, int]:
    """Maps the index of each compressed variable to its position among the compressed ones."""
    gradients = list(itertools.chain(*by_replica))
    sparse = {gradient.index for gradient in gradients if gradient.source == Source.SPARSE}
    compressed = (
        index
        for index in sorted({gradient.index for gradient in gradients})
        if _is_compressed(replica.plan, replica.parameters[index], index in sparse)
    )
    return {index: position for position, index in enumerate(compressed)}


def _prepared(
    replica: Replica, gradients: Sequence[Gradient], indices: dict[int, int]
) -> tuple[list[Gradient], list[Parameter], list[tf.Tensor]]:
    """Makes the gradients that will be compressed dense.

    Returns all gradients, the value for `Bucket.errors`, and the checks of sparse row indices.
    """
    parameters = replica.parameters
    require_listed_once([g for g in gradients if g.index in indices], parameters)
    checks: list[tf.Tensor] = []
    gradients = [
        densified(gradient, parameters[gradient.index], checks)
        if gradient.index in indices
        else gradient
        for gradient in gradients
    ]
    values = {gradient.index: gradient.values for gradient in gradients}
    errors = []
    for index in indices:
        source = Source.ZERO if values.get(index) is None else Source.DENSE
        buffer = parameters[index].exchange_state[_ERROR_FEEDBACK]
        gradient = Gradient(index, source, values.get(index))
        errors.append(parameters[index].for_exchange(buffer, gradient=gradient))
    return gradients, errors, checks


def _measured(
    replica: Replica, gradients: Sequence[Gradient], errors: Sequence[Parameter], replicas: int
) -> tuple[Overflow | None, dict[str, tf.Tensor]]:
    """Returns the overflow check, and the extra tensor that clipping needs in the all-reduce.

    That tensor, "excess", is this replica's share of the mean of (norm / clip limit)**2.
    """
    step, settings = replica.step, replica.step.settings
    is_clipped = settings.clip != Clip.NONE and bool(errors)
    if not (is_clipped or settings.skip_nonfinite):
        return None, {}
    scaled = replace(step, divisor=tf.minimum(step.divisor, 1))
    if is_clipped and settings.clip != Clip.GLOBAL_NORM:
        # A matrix's norm also bounds its elements, so it serves for a clip by value too.
        squares = _square_sum_of_each(scaled, errors)
        compressed = {error.index for error in errors}
        rest = [g for g in gradients if g.penalty or g.index not in compressed]
        total = tf.reduce_sum(squares) + replica.measure(scaled, rest)
    else:
        squares = total = replica.measure(scaled, gradients)
    overflow = Overflow(total, _MAX_SQUARE_SUM) if settings.skip_nonfinite else None
    if not is_clipped:
        return overflow, {}
    limit = step.hyperparameters["clip_limit"] * step.divisor / scaled.divisor
    share = tf.math.divide_no_nan(squares * replicas, tf.square(limit))
    share = tf.minimum(share, _MAX_SQUARE_SUM) * _SQUARES_SHRINK
    return overflow, {"excess": tf.cast(share, tf.float32)}


def _square_sum_of_each(step: Step, errors: Sequence[Parameter]) -> tf.Tensor:
    """Each gradient's squared norm, from the ops for shards, which give one sum per tensor."""

    def as_shard(error: Parameter) -> Parameter:
        size, values = error.weight.shape.num_elements(), error.gradient.values
        flat = tf.zeros([size]) if values is None else tf.reshape(values, [size])
        return error.replace(
            shard_range=(0, size), gradient=Gradient(error.index, Source.DENSE, flat)
        )

    sums = []
    for run in compression.runs_of(errors):
        first = errors[run.start]
        updater = native if first.is_native else portable_shards
        with tf.device(first.device):
            sums.append(updater.measure_shards(step, list(map(as_shard, errors[run])))[:, 0])
    return tf.concat(sums, axis=0)


def _error_scales(replica: Replica, indices: dict[int, int], excess: tf.Tensor | None) -> tf.Tensor:
    """Returns the factors that keep error feedback at the scale of a clipped gradient.

    Otherwise the error of a spike would outlast the clip, and outweigh the next gradients.
    """
    ones = tf.ones([len(replica.parameters), 2], tf.float64)
    if excess is None:
        return ones
    factors = tf.math.rsqrt(tf.maximum(tf.cast(excess, tf.float64) / _SQUARES_SHRINK, 1))
    # Round to bfloat16, so that devices agree even if their `rsqrt` differs in the last bit.
    factors = tf.cast(wire_format.bfloat16_values(wire_format.bfloat16_bits(factors)), tf.float64)
    if factors.shape.rank == 0:
        return ones * factors
    positions = [indices.get(parameter.index, 0) for parameter in replica.parameters]
    return ones * tf.gather(factors, tf.constant(positions, tf.int64))[:, None]
