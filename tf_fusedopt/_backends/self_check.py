"""Checks that the native kernels compute correctly on a device, by updating sample variables.

The reference is either the CPU's kernels or the portable path (plain TensorFlow ops). A "rule" is
an optimizer's formula, and its "slots" are its state for each variable, such as momentum.
"""

from __future__ import annotations

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from tf_fusedopt._backends import (
    flat_buffer,
    native,
    portable,
    portable_matrices,
    portable_top_k,
    wire_format,
)
from tf_fusedopt._backends.basic_rules import HEAVY_BALL
from tf_fusedopt._backends.interface import (
    Clip,
    Compressor,
    Gradient,
    Hyperparameters,
    Implementation,
    Parameter,
    Penalty,
    Settings,
    Source,
    Step,
    Treatment,
)
from tf_fusedopt._backends.matrix import Matrix
from tf_fusedopt._backends.rule import RULES_WITH_KERNELS, Rule, Shape

_TOLERANCE = 1e-5
# The cases: a size that the kernels split into several blocks with a partial last one, a 16-bit
# weight, rows that do not align with the kernels' vector loads, and a scalar.
_VARIABLES: tuple[tuple[tuple[int, ...], tf.DType, Source], ...] = (
    ((131, 535), tf.float32, Source.DENSE),
    ((33, 5), tf.float16, Source.DENSE),
    ((50, 7), tf.float32, Source.SPARSE),
    ((), tf.float32, Source.DENSE),
)


def quick_check(device: str, jit_compile: bool) -> str | None:
    """Returns what is wrong on a GPU, or None. Two update rules cover every kind of kernel pass.

    The reference is the CPU's kernels, as plain ops would take seconds to load on a GPU.
    """
    with_trust_ratio = (rule for rule in RULES_WITH_KERNELS.values() if rule.has_trust_ratio)
    names = max(with_trust_ratio, key=lambda rule: len(rule.slots)).name, HEAVY_BALL.name
    failures = (_difference(_on_the_cpu(name), device, name, jit_compile) for name in names)
    # A new thread is outside the caller's graph, gradient tape and strategy.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(next, filter(None, failures), None).result()


def compare(device: str, rule: str, jit_compile: bool, accumulation_steps: int = 1) -> str | None:
    """How one update differs between the native and the portable path, or None."""
    try:
        expected = _updated_state(device, portable, rule, accumulation_steps, jit_compile=False)
    except tf.errors.OpError as error:
        return error.message
    return _difference(expected, device, rule, jit_compile, accumulation_steps)


@functools.cache
def _on_the_cpu(rule: str) -> np.ndarray:
    return _updated_state("CPU:0", native, rule, 1, jit_compile=False)


def _difference(
    expected: np.ndarray, device: str, rule: str, jit_compile: bool, accumulation_steps: int = 1
) -> str | None:
    try:
        actual = _updated_state(device, native, rule, accumulation_steps, jit_compile=jit_compile)
    except tf.errors.OpError as error:
        return error.message
    difference = np.max(np.abs(actual - expected) / (1 + np.abs(expected)))
    if difference <= _TOLERANCE:
        return None
    mode = " under XLA" if jit_compile else ""
    return f"{rule} differs by {difference:.2g} from the expected result{mode}"


def _updated_state(
    device: str,
    implementation: Implementation,
    name: str,
    accumulation_steps: int,
    jit_compile: bool,
) -> np.ndarray:
    with tf.device(device):
        return _run(implementation, name, accumulation_steps, jit_compile)


def _run(
    implementation: Implementation, name: str, accumulation_steps: int, jit_compile: bool
) -> np.ndarray:
    random = np.random.default_rng(0)
    rule = RULES_WITH_KERNELS[name]
    cases = [case for case in _VARIABLES if rule.accepts(case[0])]
    parameters = [_sample_parameter(i, rule, random, *case) for i, case in enumerate(cases)]
    if implementation is native:
        _move_averages_to_a_flat_buffer(parameters[1:])
    first_step = Step(
        Settings(rule, Clip.GLOBAL_NORM, True, accumulation_steps),
        _hyperparameters_for(rule),
        # The last micro-batch of the third update.
        micro_step=tf.constant(3 * accumulation_steps - 1, tf.int64),
        learning_rate=tf.constant(0.1),
        divisor=tf.constant(2.0),
        exclusions=tf.zeros([len(parameters), 2], tf.bool),
        scales=tf.constant(random.uniform(0.5, 1, [len(parameters), 2])),
    )

    def run(learning_rate: tf.Tensor) -> tf.Tensor:
        step = dataclasses.replace(first_step, learning_rate=learning_rate)
        if rule is HEAVY_BALL:  # Check compression with this rule, as top-k masks its momentum.
            compressor = native if implementation is native else portable_top_k
            _exchange_top_k(compressor, step, parameters)
            _exchange_quantized(compressor, step, parameters)
        in_order = [_with_sorted_rows(implementation, parameter) for parameter in parameters]
        if accumulation_steps == 1:
            return _update(implementation, step, in_order)
        implementation.accumulate(step, in_order)
        accumulated = [
            parameter.replace(gradient=Gradient(i, Source.ACCUMULATED))
            for i, parameter in enumerate(parameters)
        ]
        return _update(implementation, step, accumulated)

    base_lr = first_step.learning_rate
    if not jit_compile:
        return _state_after(run(base_lr), parameters)
    compiled = tf.function(run, jit_compile=True, autograph=False).get_concrete_function(base_lr)
    variables = [variable for parameter in parameters for variable in _variables_of(parameter)]
    start = [variable.numpy() for variable in variables]
    # On a GPU, XLA launches the kernels in the first run, and captures a CUDA graph in the second.
    # The third updates that graph, as the learning rate has a new address. A graph that was not
    # updated would read the second run's doubled rate, and fail the check.
    learning_rates, states = (base_lr, 2 * base_lr, tf.constant(base_lr.numpy())), []
    for lr in learning_rates:
        for variable, value in zip(variables, start, strict=True):
            variable.assign(value)
        states.append(_state_after(compiled(lr), parameters))
    return np.stack([states[0], states[2]])


def _update(implementation: Implementation, step: Step, parameters: list[Parameter]) -> tf.Tensor:
    if not step.settings.rule.takes_matrices:
        return implementation.update(step, parameters)
    updater = native if implementation is native else portable_matrices
    square_sum = implementation.measure(step, parameters)
    proposals = updater.propose(step, [parameters], square_sum, owner=0)
    return updater.commit(step, parameters, square_sum, proposals)


def _with_sorted_rows(implementation: Implementation, parameter: Parameter) -> Parameter:
    gradient = parameter.gradient
    if gradient.source != Source.SPARSE:
        return parameter
    if implementation is native:
        rows, order = native.sort_rows(gradient.rows, 2**20)  # Makes the radix sort run 3 passes.
    else:
        rows, order = tf.sort(gradient.rows), tf.argsort(gradient.rows, stable=True)
    gradient = dataclasses.replace(gradient, values=tf.gather(gradient.values, order), rows=rows)
    return parameter.replace(gradient=gradient)


def _variables_of(parameter: Parameter) -> list[tf.Variable]:
    updated = parameter.weight, parameter.master, *parameter.slots.values()
    return [
        variable
        for variable in (*updated, parameter.average, parameter.accumulator)
        if variable is not None
    ]


def _state_after(square_sum: tf.Tensor, parameters: list[Parameter]) -> np.ndarray:
    results = [square_sum]
    for parameter in parameters:
        values = [variable.numpy() for variable in _variables_of(parameter)]
        if parameter.master is not None:
            # Check only that the 16-bit weight is its float32 master weight, rounded. Master
            # weights that are one ulp apart may round to different values.
            values[0] = values[0] == values[1].astype(values[0].dtype)
        results += values
    return np.concatenate([np.ravel(result).astype(np.float64) for result in results])


def _hyperparameters_for(rule: Rule) -> Hyperparameters:
    common = {rule.decay: 0.1, "clip_limit": 50.0, "l1": 0.0, "l2": 0.0, "ema_momentum": 0.5}
    # Distinct values, each of which is valid as a decay, an epsilon or a true flag.
    count = len(rule.hyperparameters)
    values = {name: (i + 1) / (count + 1) for i, name in enumerate(rule.hyperparameters)} | common
    values |= rule.sample
    flags = {name: value for name, value in rule.sample.items() if not isinstance(value, float)}
    numbers = [0 if isinstance(value, str) else value for value in values.values()]
    return Hyperparameters(list(values), tf.constant(np.array(numbers, np.float64)), flags)


def _move_averages_to_a_flat_buffer(parameters: list[Parameter]) -> None:
    slices = flat_buffer.allocate([p.average.shape for p in parameters], "average")
    for parameter, average in zip(parameters, slices, strict=True):
        average.assign(parameter.average)
        parameter.average = average


def _exchange_top_k(compressor: Compressor, step: Step, parameters: list[Parameter]) -> None:
    """Runs top-k compression and its inverse.

    Call it before the update, while both paths hold the same bits and so select the same values.
    """
    without_gradient = [p.replace(gradient=Gradient(p.index, Source.ZERO)) for p in parameters]
    # An accumulator stands for the error feedback.
    errors = [
        Parameter(p.name, p.accumulator, p.index, slots=p.slots, gradient=p.gradient)
        for p in without_gradient
    ]
    counts = [parameter.weight.shape.num_elements() // 50 + 1 for parameter in parameters]
    square_sum = tf.constant(1, tf.float64)
    words = compressor.select(step, errors, counts, square_sum)
    compressor.scatter(step, without_gradient, counts, square_sum, tf.stack([words, words]))


def _exchange_quantized(compressor: Compressor, step: Step, parameters: list[Parameter]) -> None:
    """Quantizes and dequantizes. The average serves as error feedback, the accumulator as sum."""
    first = parameters[0]
    gradient = dataclasses.replace(first.gradient, penalty=None)
    error = Parameter(first.name, first.average, gradient=gradient)
    for bits in (2, 4, 8):
        error.shard_range = 0, wire_format.tiles_of(error, bits).total
        words = compressor.quantize(step, [error], bits, tf.constant(1, tf.float64))
        without_gradient = error.replace(gradient=Gradient(0, Source.ZERO))
        total = compressor.dequantize(step, [without_gradient], bits, tf.stack([words, words]))
        shape = first.weight.shape
        first.accumulator.assign_add(tf.reshape(total[: shape.num_elements()], shape) / 8)


def _sample_parameter(
    index: int,
    rule: Rule,
    random: np.random.Generator,
    shape: Shape,
    dtype: tf.DType,
    source: Source,
) -> Parameter:
    def sample(shape: tuple[int, ...] = shape, dtype: tf.DType = tf.float32) -> tf.Tensor:
        return tf.constant(random.uniform(0.1, 1, shape), dtype)

    parameter = Parameter(
        name=f"sample_{index}",
        index=index,
        weight=tf.Variable(sample(dtype=dtype)),
        master=None if dtype == tf.float32 else tf.Variable(sample()),
        slots={
            name: tf.Variable(sample(slot_shape))
            for name, slot_shape in rule.slot_shapes(shape).items()
        },
        average=tf.Variable(sample()),
        accumulator=tf.Variable(sample()),
        matrix=Matrix(shape, (0,)) if rule.takes_matrices else None,
    )
    if source == Source.SPARSE:
        # Row 3 repeats often enough to reach the GPU kernel that sums runs of 32 equal rows.
        rows = tf.constant([shape[0] - 1, *[3] * 70, 0], tf.int64)
        gradient = Gradient(index, source, sample((len(rows), *shape[1:])) / 32, rows)
    else:
        penalty = Penalty(tf.constant(0.01), tf.constant(0.02))
        gradient = Gradient(index, source, sample(dtype=dtype), penalty=penalty)
    return parameter.replace(treatment=Treatment(decayed=True), gradient=gradient, averaged=True)
