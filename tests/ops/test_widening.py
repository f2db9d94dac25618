"""A 16-bit gradient reaches the kernels as it is."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import assert_same_bits, fit, kept_operations, small_model, snapshot
from tf_fusedopt._backends import widening

POLICIES = pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])


def always_widen(monkeypatch):
    monkeypatch.setattr(widening, "HALF_TYPES", ())


def tagger():
    keras.utils.set_random_seed(0)
    hidden = keras.layers.Dense(13, "tanh", kernel_regularizer="l2")
    layers = keras.layers.Embedding(17, 11), hidden, keras.layers.Dense(3)
    return keras.Sequential([keras.Input((5,), dtype="int32"), *layers])


BATCH = tf.constant(np.arange(10).reshape(2, 5) % 7), tf.ones([2, 5, 3]) / 8


@pytest.mark.sweep(1)
@POLICIES
@pytest.mark.parametrize("window", [None, 2])
def test_xla_makes_no_float32_copy_and_the_bits_stay(policy, window, monkeypatch):
    keras.config.set_dtype_policy(policy)

    def run():
        model = tagger()
        model.compile(fo.FusedAdamW(global_clipnorm=1.0, gradient_accumulation_steps=window), "mse")
        step = tf.function(model.train_step, jit_compile=True, autograph=False)
        for _ in range(4):
            step(BATCH)
        assert int(model.optimizer.iterations) == 4 // (window or 1)
        text = step.experimental_get_compiler_ir(BATCH)(stage="optimized_hlo")
        # The first call that takes rows has the gradients, and after them the variables.
        operands = re.findall(r"operand_layout_constraints=\{(.*s64\[10\].*?\})\}", text)[0]
        gradients = re.findall(r"(\w+)\[(?:10,11|11,13|13,3)\]", operands)[:3]
        return gradients, snapshot(model.weights, model.optimizer.variables)

    gradients, state = run()
    always_widen(monkeypatch)
    wide_gradients, expected = run()
    assert gradients == ["bf16" if policy == "mixed_bfloat16" else "f16"] * 3
    assert wide_gradients == ["f32"] * 3
    assert_same_bits(state, expected)


def widening_casts(function, *arguments):
    """The shapes of the matrices that a traced function widens."""
    graph = function.get_concrete_function(*arguments).graph
    casts = (op.outputs[0] for op in kept_operations(graph) if op.type == "Cast")
    return [each.shape for each in casts if each.dtype == tf.float32 and each.shape.rank == 2]


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, {"shard_state": True}], ids=["summed", "sharded"])
def test_a_bucket_takes_it_as_it_is(options, mirrored, monkeypatch):
    keras.config.set_dtype_policy("mixed_float16")

    def run():
        with mirrored.scope():
            model = small_model(keras.regularizers.L2(0.1))
            optimizer = fo.FusedAdam(0.01, **options)
        fit(model, optimizer, epochs=1)
        assert int(optimizer.iterations.numpy()) > 0
        batch = tf.ones([4, 6]), tf.ones([4, 2])
        casts = widening_casts(tf.function(lambda: mirrored.run(model.train_step, (batch,))))
        return sum(shape in ([6, 7], [7, 2]) for shape in casts), snapshot(model.weights)

    copies, weights = run()
    always_widen(monkeypatch)
    wide_copies, expected = run()
    assert (copies, wide_copies) == (0, 4)
    assert_same_bits(weights, expected)


@pytest.mark.parametrize(("implementation", "xla"), [("native", True), ("portable", False)])
def test_a_window_takes_a_tied_tables_parts_as_they_are(implementation, xla):
    table = keras.Variable(np.ones((6, 3)), dtype="float32")
    table.regularizer = keras.regularizers.L2(0.5)
    optimizer = fo.FusedSGD(1.0, gradient_accumulation_steps=2, implementation=implementation)

    @tf.function(jit_compile=xla)
    def step(tokens):
        with tf.GradientTape() as tape:
            looked_up = tf.cast(tf.gather(table.value, tokens), tf.bfloat16)
            loss = tf.reduce_sum(looked_up) + 4 * tf.reduce_sum(tf.cast(table.value, tf.bfloat16))
            loss = tf.cast(loss, tf.float32) + table.regularizer(table)
        optimizer.apply(tape.gradient(loss, [table]), [table])

    for tokens in ([1, 1, 4], [4, 0, 4]):
        step(tf.constant(tokens))
    assert table.numpy()[:, 2].tolist() == [-4.5, -5, -4, -4, -5.5, -4]
    kept = kept_operations(step.get_concrete_function(tf.constant(tokens)).graph)
    is_dense = [op.outputs[0].shape == [6, 3] for op in kept if op.type == "UnsortedSegmentSum"]
    assert not any(is_dense)


def test_a_row_that_a_sum_of_segments_drops_stays_dropped():
    table, optimizer = (
        tf.Variable(tf.zeros((2, 1))),
        fo.FusedSGD(2.0, gradient_accumulation_steps=2),
    )

    @tf.function
    def step(dense, rows):
        sparse = tf.math.unsorted_segment_sum([[np.inf], [1.0]], rows, 2)
        optimizer.apply([tf.add_n([dense, sparse])], [table])

    for _ in range(2):
        step(tf.ones((2, 1)), tf.constant([-1, 1]))
    assert table.numpy().tolist() == [[-2], [-4]]


def test_joining_is_exact_for_any_types_and_lengths():
    random = np.random.default_rng(0)
    sizes, dtypes = (0, 1, 37, 40000, 5), (tf.float16, tf.bfloat16, tf.float32)
    parts = [tf.cast(random.normal(size=n), dtype) for n in sizes for dtype in dtypes]
    join = tf.function(lambda: widening.joined([tf.cast(p, tf.float32) for p in parts], True))
    assert "FusedOptJoin" in [op.type for op in join.get_concrete_function().graph.get_operations()]
    assert_same_bits([join()], [tf.concat([tf.cast(each, tf.float32) for each in parts], 0)])


def test_a_cast_that_waits_for_a_check_keeps_it():
    weight, optimizer = tf.Variable([1.0]), fo.FusedSGD()

    @tf.function
    def step(gradient):
        with tf.control_dependencies([tf.debugging.Assert(gradient[0] > 0, ["not positive"])]):
            widened = tf.cast(gradient, tf.float32)
        optimizer.apply([widened], [weight])

    with pytest.raises(tf.errors.InvalidArgumentError, match="not positive"):
        step(tf.constant([-1.0], tf.float16))
    assert weight.numpy() == [1]
