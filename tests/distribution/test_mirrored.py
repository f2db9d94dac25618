import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests import overlap
from tests.devices import FIRST, SECOND
from tests.helpers import (
    assert_close,
    assert_same_bits,
    compile_options,
    copies,
    fit,
    on_replicas,
    regression_data,
    rows,
    small_model,
)
from tf_fusedopt._distributed.exchanges import packing


def lamb():
    return fo.FusedLAMB(0.01, weight_decay=0.1, global_clipnorm=0.5, use_ema=True)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("kind", ["mirrored", "one_device"])
def test_fit_matches_one_device(kind, mirrored):
    strategy = mirrored if kind == "mirrored" else tf.distribute.OneDeviceStrategy(SECOND)
    options = {"regularizer": "l1", "kernel_constraint": keras.constraints.MaxNorm(0.9)}
    expected = small_model(**options)
    history = fit(expected, lamb(), validation_split=0.25, callbacks=[fo.SwapEMAWeights()])
    with strategy.scope():
        model = small_model(**options)
        ours = fit(model, lamb(), validation_split=0.25, callbacks=[fo.SwapEMAWeights()])
    assert_close(model.weights, expected.weights)
    assert_close([ours["val_loss"]], [history["val_loss"]])
    assert "fused" in model.optimizer.summary(None)
    for variable in (*model.weights, *model.optimizer.variables):
        first, *others = copies(variable)
        assert_same_bits(others, [first] * (strategy.num_replicas_in_sync - 1))


def test_plain_compile_under_mixed_float16_stays_finite_and_identical(mirrored):
    keras.config.set_dtype_policy("mixed_float16")
    x, y = regression_data()
    x[7] = np.inf  # The second replica's half of the first batch.
    with mirrored.scope():
        model = small_model("l2")
        model.compile(fo.FusedAdam(gradient_accumulation_steps=2), "mse")
    model.fit(x, y, 8, verbose=0, shuffle=False)
    assert int(model.optimizer.inner_optimizer.skipped_steps) == 1
    for variable in model.weights:
        assert np.isfinite(variable).all()
        assert_same_bits(copies(variable)[:1], copies(variable)[1:])


def test_each_replica_runs_one_update_after_one_reduction(mirrored):
    with mirrored.scope():
        weights, optimizer = [tf.Variable(tf.ones(3)) for _ in range(7)], fo.FusedAdam()
    step = tf.function(lambda: mirrored.run(lambda: optimizer.apply([tf.ones(3)] * 7, weights)))
    graph = step.get_concrete_function().graph
    updates = [op for op in graph.get_operations() if op.type == "FusedOptUpdate"]
    assert sorted(op.device[-5:] for op in updates) == ["CPU:0", "CPU:1"]
    # Between two CPUs of one process, a reduction is a plain sum.
    assert [op.outputs[0].shape for op in graph.get_operations() if op.type == "AddN"] == [[21]]


def test_nothing_is_sent_until_the_window_ends(mirrored):
    with mirrored.scope():
        weight, optimizer = tf.Variable(tf.ones(10)), fo.FusedSGD(gradient_accumulation_steps=3)
    step = tf.function(lambda: mirrored.run(lambda: optimizer.apply([tf.ones(10)], [weight])))
    sent = []
    for _ in range(3):
        step()
        sent.append(int(optimizer.bytes_sent))
    assert sent == [0, 0, 4 * (10 + 1)]  # And whether the variable had a gradient.
    # Between two CPUs of one process, a reduction is a plain sum.
    graph = step.get_concrete_function().graph
    branches = [node.op for each in graph.as_graph_def().library.function for node in each.node_def]
    assert "AddN" in branches
    assert "AddN" not in [op.type for op in graph.get_operations()]


def test_repeated_rows_are_summed_before_they_are_sent(mirrored):
    with mirrored.scope():
        table, optimizer = tf.Variable(tf.zeros([9, 2])), fo.FusedSGD(1.0)
    gradients = on_replicas(mirrored, [rows([4] * 50, np.ones((50, 2))), rows([], np.ones((0, 2)))])
    tf.function(mirrored.run)(lambda gradient: optimizer.apply([gradient], [table]), (gradients,))
    assert int(optimizer.bytes_sent) == 8 + 2 * 4
    assert [copy[4, 0] for copy in copies(table)] == [-50, -50]
    assert "rows, gathered" in optimizer.summary(None)


def test_replicas_may_differ_in_the_kind_of_gradient(mirrored):
    with mirrored.scope():
        weights, optimizer = [tf.Variable(tf.zeros([2, 1])) for _ in range(3)], fo.FusedSGD(1.0)
    dense, sparse = tf.ones([2, 1]), rows([1], [[4.0]])
    lists = [[dense, None, None], [sparse, dense, sparse]]
    mirrored.run(lambda i: optimizer.apply(lists[i], weights), (on_replicas(mirrored, [0, 1]),))
    assert [copies(w)[0][:, 0].tolist() for w in weights] == [[-1, -5], [-1, -1], [0, -4]]


def test_a_window_updates_a_variable_that_one_replica_alone_has_used(mirrored):
    with mirrored.scope():
        weights = [tf.Variable(1.0) for _ in range(3)]
        optimizer = fo.FusedSGD(1.0, weight_decay=0.5, gradient_accumulation_steps=2)
    one = tf.constant(1.0)
    lists = [[one, None, None], [one, one, None]]
    for _ in range(2):
        mirrored.run(lambda i: optimizer.apply(lists[i], weights), (on_replicas(mirrored, [0, 1]),))
    assert [copies(weight) for weight in weights] == [[-1.5, -1.5], [-0.5, -0.5], [1, 1]]


def test_variables_of_several_dtypes_in_a_traced_step(mirrored):
    with mirrored.scope():
        weights = [tf.Variable([0.0], dtype=dtype) for dtype in (tf.float32, tf.float64)]
        optimizer = fo.FusedSGD(1.0)
    tf.function(lambda: mirrored.run(lambda: optimizer.apply([[1.0], [2.0]], weights)))()
    assert_close(weights, [[-2], [-4]])


def test_float8_scales_take_the_replicas_maximum(mirrored):
    with mirrored.scope():
        scale, optimizer = keras.Variable([1.0, 1.0]), fo.FusedSGD()
    scale.overwrite_with_gradient = True
    values = on_replicas(mirrored, [tf.constant([5.0, 2.0]), tf.constant([3.0, 4.0])])
    mirrored.run(lambda value: optimizer.apply([value], [scale]), (values,))
    assert_close(copies(scale), [[5, 4], [5, 4]])


def test_an_open_window_of_float8_scales_keeps_the_maximum_on_fewer_replicas(mirrored):
    def built():
        scale, optimizer = keras.Variable([1.0, 1.0]), fo.FusedSGD(gradient_accumulation_steps=2)
        scale.overwrite_with_gradient = True
        optimizer.build([scale])
        return scale, optimizer

    with mirrored.scope():
        scale, optimizer = built()
    values = on_replicas(mirrored, [tf.constant([5.0, 2.0]), tf.constant([3.0, 4.0])])
    mirrored.run(lambda value: optimizer.apply([value], [scale]), (values,))
    optimizer.save_own_variables(store := {})
    scale, optimizer = built()
    optimizer.load_own_variables(store)
    optimizer.apply([tf.ones(2)], [scale])
    assert_close([scale], [[5, 4]])


def test_gradients_that_fill_several_buckets(mirrored, monkeypatch):
    monkeypatch.setattr(packing, "_BUCKET_BYTES", 64)
    sizes = [3, 40, 0, 9, 9, 1]
    with mirrored.scope():
        weights, optimizer = [tf.Variable(tf.zeros(size)) for size in sizes], fo.FusedSGD(1.0)
    gradients = [tf.range(size, dtype=tf.float32) + size for size in sizes]
    mirrored.run(lambda: optimizer.apply(gradients, weights))
    assert_close(weights, [-2 * gradient for gradient in gradients])


@pytest.mark.usefixtures("small_buckets")
def test_buckets_leave_during_the_backward_pass(mirrored):
    with mirrored.scope():
        model, optimizer = overlap.deep_model(), fo.FusedSGD(0.01)
    step = overlap.traced(lambda x: mirrored.run(overlap.step_of(model, optimizer), (x,)))
    # Between two CPUs of one process, a reduction is a plain sum.
    overlap.assert_overlaps(step.graph, "AddN", replicas=2)
    step(overlap.batch(0))
    expected = overlap.deep_model()
    overlap.step_of(expected, fo.FusedSGD(0.02))(overlap.batch(0))
    assert_close(model.weights, expected.weights)


def test_misplaced_optimizers_and_variables_are_refused(mirrored):
    outside_weight, outside = tf.Variable(1.0), fo.FusedSGD()
    with mirrored.scope():
        weight, inside = tf.Variable(1.0), fo.FusedSGD()
    with pytest.raises(ValueError, match="Create the optimizer inside"):
        mirrored.run(lambda: outside.apply([1.0], [weight]))
    with pytest.raises(ValueError, match="same strategy"):
        outside.apply([1.0], [weight])
    with pytest.raises(ValueError, match="same strategy"):
        inside.build([outside_weight])
    with pytest.raises(ValueError, match=r"inside `strategy\.run`"):
        inside.apply([1.0], [weight])


def test_xla_around_several_replicas_is_refused(mirrored):
    with mirrored.scope():
        weight, optimizer = tf.Variable(1.0), fo.FusedSGD()
    step = tf.function(lambda: optimizer.apply([1.0], [weight]), jit_compile=True)
    with pytest.raises(ValueError, match="cannot run under `jit_compile=True`"):
        tf.function(lambda: mirrored.run(step))()


@pytest.mark.sweep(1)
@pytest.mark.parametrize("cls", [fo.DGCMomentum, fo.DistributedFusedLAMB])
def test_one_device_is_a_world_of_one(cls):
    expected = small_model()
    fit(expected, cls())
    with tf.distribute.OneDeviceStrategy(SECOND).scope():
        model = small_model()
        fit(model, cls())
    assert_same_bits(model.weights, expected.weights)


def test_another_strategy_is_refused():
    strategy = tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        weight, optimizer = tf.Variable(1.0), fo.FusedSGD()
    with pytest.raises(NotImplementedError, match="CentralStorageStrategy"):
        strategy.run(lambda: optimizer.apply([1.0], [weight]))


@pytest.mark.long
def test_later_strategies_of_a_process_train_as_the_first_does():
    """Their collectives differ in dtype and shape, which TensorFlow remembers by their numbers."""

    def normalized():
        layer = keras.layers.BatchNormalization(synchronized=True)
        return keras.Sequential([small_model(), layer])

    def root(y_true, y_pred):
        return tf.sqrt(tf.reduce_mean((y_true - y_pred) ** 2))

    def trained(build, loss, window, mode, scales):
        model, optimizer = build(), fo.FusedSGD(0.1, gradient_accumulation_steps=window)
        optimizer = fo.LossScaleOptimizer(optimizer) if scales else optimizer
        model.compile(optimizer, loss, **compile_options(mode))
        model.fit(*regression_data(16), 8, verbose=0, shuffle=False)
        return model.weights

    cases = [
        ([FIRST, SECOND], (small_model, "mse", None, "xla", False)),
        ([FIRST, SECOND], (normalized, "mse", 2, "graph", False)),
        ([SECOND, FIRST], (small_model, root, None, "graph", True)),
    ]
    for devices, case in cases:
        with tf.distribute.MirroredStrategy(devices).scope():
            weights = trained(*case)
        assert_close(weights, trained(*case))
