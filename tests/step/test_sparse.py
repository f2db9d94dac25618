import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import assert_close, compile_options, operations, rows, stepper
from tests.scenario import Scenario, Spec

# Rows narrower than a pack, as wide as one, wider than a chunk, and of no width.
TABLES = [(40,), (9, 3), (5, 16), (30, 2, 17), (3, 20001), (5000, 7), (4, 0)]


@pytest.mark.sweep(4)
@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize(("rule", "lazy"), [("lars", False), ("adam", False), ("adam", True)])
def test_tables_of_every_width(rule, lazy, window, implementation):
    options = {"weight_decay": 0.1, "clipnorm": 3.0, "gradient_accumulation_steps": window}
    specs = [
        Spec(shape, sparse=True) for shape in TABLES if implementation == "native" or all(shape)
    ]
    Scenario(rule, specs, {**options, **({"lazy": True} if lazy else {})}, implementation).check()


@pytest.mark.sweep(8)
@pytest.mark.parametrize("lazy", [False, True])
def test_an_empty_gradient(lazy, implementation, mode):
    table = keras.Variable(np.ones((3, 2), "float32"))
    optimizer = fo.FusedSGD(
        0.5, weight_decay=1.0, global_clipnorm=1.0, lazy=lazy, implementation=implementation
    )
    stepper(optimizer, [table], mode)(rows([], np.zeros((0, 2))))
    assert_close([table], [np.full((3, 2), 1.0 if lazy else 0.5)])


@pytest.mark.parametrize("repeats", [1, 2, 3, 16, 17, 1000])
def test_a_row_that_is_repeated_gets_its_whole_sum(repeats, implementation):
    table, optimizer = (
        tf.Variable(tf.zeros([2, 1])),
        fo.FusedSGD(1.0, lazy=True, implementation=implementation),
    )
    stepper(optimizer, [table])(rows([1] * repeats, [[1.0]] * repeats))
    assert table.numpy()[:, 0].tolist() == [0, -repeats]


@pytest.mark.sweep(6)
@pytest.mark.parametrize("lazy", [False, True])
def test_a_count_of_rows_that_depends_on_the_data(lazy, implementation, mode):
    table = tf.Variable(tf.ones([4, 1]))
    optimizer = fo.FusedSGD(0.5, weight_decay=1.0, lazy=lazy, implementation=implementation)

    @tf.function(jit_compile=mode == "xla")
    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table, ids[ids > 0]))
        optimizer.apply(tape.gradient(loss, [table]), [table])

    step(tf.constant([0, 3, 0, 1, 3, -7]))
    absent = 1 if lazy else 0.5
    assert table.numpy()[:, 0].tolist() == [absent, 0, absent, -0.5]


@pytest.mark.parametrize("lazy", [False, True])
def test_the_portable_path_under_xla_ignores_a_row_out_of_range(lazy):
    table = tf.Variable(tf.zeros([3, 1]))
    optimizer = fo.FusedSGD(1.0, 0.5, lazy=lazy, clipnorm=1.0, implementation="portable")
    stepper(optimizer, [table], "xla")(rows([-1, 1, 3], np.ones((3, 1))))
    assert table.numpy()[:, 0].tolist() == [0, -1, 0]


@pytest.mark.sweep(4)
def test_lazy_touches_the_rows_of_the_window_and_no_others(implementation, mode):
    table = keras.Variable(np.ones((4, 1), "float32"))
    optimizer = fo.FusedSGD(
        0.5, weight_decay=1, lazy=True, gradient_accumulation_steps=2, implementation=implementation
    )
    step = stepper(optimizer, [table], mode)
    for window, expected in (
        ((rows([0], [[0.0]]), rows([2], [[0.0]])), [0.5, 1, 0.5, 1]),
        ((rows([1], [[0.0]]), None), [0.5, 0.5, 0.5, 1]),
        ((tf.zeros([4, 1]), rows([0], [[0.0]])), [0.25, 0.25, 0.25, 0.5]),
        ((None, None), [0.25, 0.25, 0.25, 0.5]),
    ):
        for gradient in window:
            step(gradient)
        assert table.numpy()[:, 0].tolist() == expected


def embedding_model(regularizer=None):
    keras.utils.set_random_seed(0)
    table = keras.layers.Embedding(50, 4, embeddings_regularizer=regularizer)
    layers = [
        keras.Input((3,), dtype="int32"),
        table,
        keras.layers.Flatten(),
        keras.layers.Dense(1),
    ]
    return keras.Sequential(layers)


DATA = np.arange(24).reshape(8, 3), np.ones((8, 1))


def test_sparse_and_dense_variables_share_one_op_and_no_dense_gradient_is_built():
    model = embedding_model()
    model.compile(fo.FusedAdam(global_clipnorm=1.0), "mse")
    ops = operations(tf.function(model.train_step), DATA)
    assert ops.count("FusedOptUpdate") == 1
    assert "UnsortedSegmentSum" not in ops


@pytest.mark.sweep(1)
def test_lazy_does_not_apply_to_a_regularized_table(mode):
    ours, stock = embedding_model("l2"), embedding_model("l2")
    ours.compile(fo.FusedAdam(lazy=True), "mse", **compile_options(mode))
    stock.compile(keras.optimizers.Adam(), "mse", **compile_options(mode))
    with pytest.warns(UserWarning, match="`lazy=True` does not apply to .*embeddings"):
        ours.fit(*DATA, batch_size=4, verbose=0, shuffle=False)
    stock.fit(*DATA, batch_size=4, verbose=0, shuffle=False)
    assert_close(ours.weights, stock.weights)
