"""Small things that many tests need."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tf_fusedopt._core.optimizer import FusedOptimizer

ROOT = Path(__file__).resolve().parents[1]
BASES = (fo.ElementwiseOptimizer, fo.TensorOptimizer, fo.MatrixOptimizer)
OPTIMIZERS = [
    cls
    for cls in map(vars(fo).get, fo.__all__)
    if isinstance(cls, type) and issubclass(cls, FusedOptimizer) and cls not in BASES
]
STOCK = {
    fo.FusedSGD: keras.optimizers.SGD,
    fo.FusedAdam: keras.optimizers.Adam,
    fo.FusedAdamW: keras.optimizers.AdamW,
    fo.FusedLAMB: keras.optimizers.Lamb,
    fo.FusedLion: keras.optimizers.Lion,
    fo.FusedRMSprop: keras.optimizers.RMSprop,
}


def in_mode(mode, function):
    return function if mode == "eager" else tf.function(function, jit_compile=mode == "xla")


def compile_options(mode):
    return {"run_eagerly": mode == "eager", "jit_compile": mode == "xla"}


def stepper(optimizer, variables, mode="eager"):
    """`step(*gradients)`, where numbers and lists become float32 tensors."""
    apply = in_mode(mode, lambda gradients: optimizer.apply(gradients, variables))

    def step(*gradients):
        as_is = (tf.Tensor, tf.IndexedSlices, type(None))
        apply([g if isinstance(g, as_is) else tf.constant(g, tf.float32) for g in gradients])

    return step


def on_replicas(strategy, values):
    return strategy.experimental_distribute_values_from_function(
        lambda context: values[context.replica_id_in_sync_group]
    )


def copies(variable):
    variable = variable.value if isinstance(variable, keras.Variable) else variable
    return [copy.numpy() for copy in getattr(variable, "values", [variable])]


def rows(indices, values):
    return tf.IndexedSlices(tf.constant(values, tf.float32), tf.constant(indices, tf.int32))


def as_array(value):
    return np.array(value.numpy() if hasattr(value, "numpy") else value)


def snapshot(*groups):
    return [as_array(variable) for group in groups for variable in group]


def assert_same_bits(actual, expected):
    assert len(actual) == len(expected)
    for one, other in zip(actual, expected, strict=True):
        assert as_array(one).tobytes() == as_array(other).tobytes()


def assert_close(actual, expected, tolerance=1e-5):
    """To float32 rounding over a few steps, for values near 1."""
    assert len(actual) == len(expected)
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_allclose(
            as_array(one).astype(np.float64),
            as_array(other).astype(np.float64),
            rtol=tolerance,
            atol=tolerance / 10,
            equal_nan=False,
        )


def operations(function, *arguments):
    """The op types that are left once TensorFlow has pruned the traced function."""
    return [op.type for op in kept_operations(function.get_concrete_function(*arguments).graph)]


def normal(shape, seed):
    return np.float32(np.random.default_rng(seed).normal(size=shape))


def kept_operations(graph):
    outputs = {*graph.control_outputs, *(output.op for output in graph.outputs)}
    return outputs | awaited_by(*outputs)


def awaited_by(*operations):
    """The ops that must run before these."""
    pending, found = list(operations), set()
    while pending:
        operation = pending.pop()
        new = {*(tensor.op for tensor in operation.inputs), *operation.control_inputs} - found
        found |= new
        pending += new
    return found


def native_in_each_mode_and_portable(test):
    """For a test with many cases: the portable path is slow to trace, and slower to compile."""
    paths = [("native", "eager"), ("native", "graph"), ("native", "xla"), ("portable", "graph")]
    return pytest.mark.parametrize(("implementation", "mode"), paths)(test)


def regression_data(samples=32, features=6):
    random = np.random.default_rng(0)
    x = random.normal(size=(samples, features)).astype("float32")
    return x, np.stack([x[:, 0] * x[:, 1], x[:, 2]], axis=1)


def small_model(regularizer=None, **layer_options):
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input((6,)),
            keras.layers.Dense(
                7, "tanh", kernel_regularizer=regularizer, name="hidden", **layer_options
            ),
            keras.layers.Dense(2, name="head"),
        ]
    )


def fit(model, optimizer, mode="graph", epochs=2, batch_size=8, **options):
    model.compile(optimizer, "mse", **compile_options(mode))
    x, y = regression_data()
    return model.fit(x, y, batch_size, epochs, verbose=0, shuffle=False, **options).history


def start_python(*arguments, cwd=ROOT, **environment):
    lean = "" if "examples/" in str(arguments[0]) else "1"  # They need scikit-learn.
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"LEAN_IMPORTS": lean} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0, seconds=600):
    try:
        output, errors = process.communicate(timeout=seconds)
    finally:
        process.kill()
    assert process.returncode == status, output + errors
    return output if status == 0 else output + errors


def run_code(code, status=0, **options):
    return finish(start_python("-c", textwrap.dedent(code), **options), status)
