"""Dense training matches one process on the total batch, and DGC matches its oracle."""

import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from tests.distribution.dgc_scenario import OPTIONS, check_dgc
from tests.helpers import assert_close, assert_same_bits, in_mode, rows, small_model
from tests.horovod.on_rank import (
    BATCH,
    RANK,
    SIZE,
    assert_alike_on_all_ranks,
    fit_shard,
    fit_whole,
    randomize,
)
from tf_fusedopt._core.any_optimizer import keras_state_of

OPTIMIZERS = {
    "fused": lambda: fo.FusedLAMB(
        0.01, weight_decay=0.1, global_clipnorm=0.5, implementation="native"
    ),
    "stock": lambda: keras.optimizers.SGD(0.1, 0.9, global_clipnorm=0.5),
}


@pytest.mark.sweep(1)
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.ranks(2, 3)
def test_fit_matches_one_process_in_any_world(kind, passes):
    expected, model = small_model("l2"), randomize(small_model("l2"))
    fit_whole(expected, OPTIMIZERS[kind](), batch=BATCH * passes)
    options = {"backward_passes_per_step": passes, "average_aggregated_gradients": True}
    fit_shard(model, hvd.DistributedOptimizer(OPTIMIZERS[kind](), **options))
    assert_close(model.weights, expected.weights)
    assert_alike_on_all_ranks([*model.weights, *model.optimizer.variables])
    assert kind == "stock" or "fused  " in model.optimizer.summary(None)


@pytest.mark.long
@pytest.mark.parametrize("name", ["warmup", "window"])
@pytest.mark.ranks(2, 3)
def test_dgc_matches_a_simulation_in_any_world(name):
    optimizer, _ = check_dgc(OPTIONS[name], horovod=hvd)
    assert_alike_on_all_ranks(optimizer._engine.built.variables)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("name", "implementation"), [("unmasked", "native"), ("clipnorm", "portable")]
)
def test_dgc_in_eager_mode(name, implementation):
    optimizer, _ = check_dgc(OPTIONS[name], implementation, "eager", horovod=hvd)
    assert_alike_on_all_ranks(optimizer._engine.built.variables)


def test_dgc_takes_three_collectives_for_any_number_of_variables():
    weights = [tf.Variable(tf.zeros([size, 1])) for size in [1000, 5, 30] * 9]
    optimizer = hvd.DistributedOptimizer(fo.DGCMomentum(sparsity=0.99, min_size=20))
    sparse = rows([RANK] * (RANK + 1), [[1]] * (RANK + 1))
    gradients = [sparse if w.shape[0] == 30 else tf.ones(w.shape) for w in weights]
    step = tf.function(lambda: optimizer.apply(gradients, weights))
    step()
    kinds = [op.type for op in step.get_concrete_function().graph.get_operations()]
    assert sorted(kind[7:] for kind in kinds if "Horovod" in kind) == [
        "Allgather",
        "Allgather",
        "Allreduce",
    ]
    assert_close([weights[-1][:2]], [[[-0.005], [-0.01]]])


@pytest.mark.sweep(2)
@pytest.mark.parametrize("cls", [fo.FusedSGD, keras.optimizers.SGD])
@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({}, 1.5),
        ({"op": hvd.Sum}, 3),
        ({"backward_passes_per_step": 2}, 3),
        ({"compression": hvd.Compression.fp16, "gradient_predivide_factor": 2.0}, 1.5),
        ({"sparse_as_dense": True, "device_dense": "CPU:0"}, 1.5),
    ],
)
def test_the_arguments_in_a_custom_loop(cls, options, step):
    weights = [keras.Variable(np.zeros((3, 1), "float32")) for _ in range(2)]
    optimizer = hvd.DistributedOptimizer(cls(1.0), **options)
    gradients = [tf.fill([3, 1], RANK + 1.0), rows([2, 2], [[RANK], [1]])]
    apply = tf.function(lambda: optimizer.apply(gradients, weights))
    for _ in range(options.get("backward_passes_per_step", 1)):
        assert not np.any(weights[0])
        apply()
    assert_close(weights, [[[-step]] * 3, [[0], [0], [-step]]])


def test_compression_halves_the_payload_and_micro_steps_send_nothing():
    sent = []
    for options in ({}, {"compression": hvd.Compression.fp16}, {"backward_passes_per_step": 2}):
        optimizer = hvd.DistributedOptimizer(fo.FusedSGD(), **options)
        optimizer.apply([tf.ones(1000)], [tf.Variable(tf.ones(1000))])
        sent.append(int(optimizer.bytes_sent))
    assert sent == [4000 + 640, 2000 + 640, 0]  # 640 bytes show that the ranks are in step.


@pytest.mark.sweep(2)
def test_lazy_rows_in_a_window_and_16_bit_weights(mode):
    table = tf.Variable(tf.ones([4, 1], tf.bfloat16))
    inner = fo.FusedSGD(0.5, weight_decay=1.0, lazy=True, gradient_accumulation_steps=2)
    optimizer = hvd.DistributedOptimizer(inner)
    step = in_mode(mode, lambda: optimizer.apply([rows([RANK], [[1.0]])], [table]))
    if mode == "xla":
        with pytest.raises(ValueError, match="jit_compile=False"):
            step()
        return
    step(), step()
    assert table.numpy()[:, 0].tolist() == [0.25, 0.25, 1, 1]


def test_a_window_updates_a_variable_that_one_rank_alone_has_used():
    weights = [tf.Variable(1.0) for _ in range(3)]
    inner = fo.FusedSGD(1.0, weight_decay=0.5, gradient_accumulation_steps=2)
    optimizer, one = hvd.DistributedOptimizer(inner), tf.constant(1.0)
    for _ in range(2):
        optimizer.apply([one, one if RANK else None, None], weights)
    assert [float(weight) for weight in weights] == [-0.5, 0, 1]


def test_a_gradient_that_is_constant_on_one_rank_only():
    weight, optimizer = tf.Variable([2.0]), hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
    compressed = hvd.DistributedOptimizer(fo.FusedSGD(1.0), compression=hvd.Compression.fp16)
    for each in (optimizer, compressed):
        tf.function(lambda each=each: each.apply([weight * 1 if RANK else tf.zeros(1)], [weight]))()
    assert weight.numpy().tolist() == [0.5]


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("cls", "passes"),
    [(fo.FusedSGD, 1), (fo.FusedSGD, 2), (fo.DGCMomentum, 1), (fo.DistributedFusedLAMB, 1)],
)
def test_rank_0_alone_logs_in_a_step_with_a_regularizer(cls, passes):
    """A `py_function` keeps the regularizer from being fused, in that rank's graph only."""

    def train(traced):
        weights = [keras.Variable([1.0, -2.0]), keras.Variable([3.0])]
        for weight in weights:
            weight.regularizer = keras.regularizers.L1L2(0.1, 0.2)
        optimizer = hvd.DistributedOptimizer(cls(0.1), backward_passes_per_step=passes)

        def step():
            with tf.GradientTape() as tape:
                # The second variable's gradient is its regularizer's alone.
                loss = tf.reduce_sum(weights[0] ** 2) * (RANK + 1)
                loss += tf.add_n([each.regularizer(each) for each in weights])
            gradients = tape.gradient(loss, weights)
            if RANK == 0:
                tf.py_function(lambda _: None, [loss], [])
            optimizer.apply(gradients, weights)

        run = tf.function(step, autograph=False) if traced else step
        run(), run()
        return weights, optimizer.summary(None)

    (expected, _), (weights, summary) = train(False), train(True)
    assert summary.count("not found in the gradient") == (0 if RANK else 2)
    assert_close(weights, expected)
    assert_alike_on_all_ranks(weights)


@pytest.mark.long
@pytest.mark.ranks(3)
def test_several_steps_per_execution_with_three_ranks_that_lag_in_turn():
    """Each iteration of the loop repeats the collectives' names, so none may begin early."""
    steps = iter(range(99))

    class Lagging(keras.Sequential):
        def train_step(self, data):
            tf.py_function(lambda: time.sleep(0.03 * (next(steps) % SIZE == RANK)), [], [])
            return super().train_step(data)

    expected, model = small_model(), randomize(Lagging([keras.Input((6,)), small_model()]))
    expected.compile(fo.FusedLAMB(0.01), "mse", run_eagerly=True)
    optimizer = hvd.DistributedOptimizer(fo.DistributedFusedLAMB(0.01, alignment=4))
    model.compile(optimizer, "mse", steps_per_execution=3)
    fit_whole(expected, epochs=2), fit_shard(model, epochs=2)
    assert_close(model.weights, expected.weights)


def test_two_optimizers_in_one_step():
    weights = [tf.Variable([0.0]) for _ in range(2)]
    first, second = (hvd.DistributedOptimizer(fo.FusedSGD(1.0)) for _ in range(2))

    @tf.function
    def step():
        first.apply([tf.constant([RANK + 1.0])], weights[:1])
        second.apply([tf.constant([RANK + 5.0])], weights[1:])

    step()
    assert_close(weights, [[-1.5], [-5.5]])


@pytest.mark.long
def test_a_multi_optimizer():
    def make():
        by_layer = keras.optimizers.OptimizerMap(fo.FusedSGD(0.1), {".*head.*": fo.FusedLARS(1.0)})
        return keras.optimizers.MultiOptimizer(by_layer)

    expected, model = small_model(), randomize(small_model())
    fit_whole(expected, make())
    fit_shard(model, hvd.DistributedOptimizer(make()))
    assert_close(model.weights, expected.weights)


@pytest.mark.ranks(3)
def test_a_process_set_of_two_among_three_ranks():
    ranks = list(range(1, SIZE))
    process_set = hvd.add_process_set(ranks)
    weight = tf.Variable([0.0])
    optimizer = hvd.DistributedOptimizer(fo.FusedSGD(1.0), process_set=process_set)
    tf.function(lambda: optimizer.apply([tf.constant([RANK + 1.0])], [weight]))()
    assert_close([weight], [[-1 - (np.mean(ranks) if RANK else 0)]])


@pytest.mark.sweep(1)
@pytest.mark.parametrize("cls", [fo.FusedAdamW, keras.optimizers.AdamW])
def test_a_trained_optimizer_keeps_its_state_and_exclusions(cls):
    def trained():
        model, optimizer = small_model(), cls(0.01, weight_decay=0.9)
        optimizer.exclude_from_weight_decay([model.layers[0].kernel])
        fit_whole(model, optimizer)
        return model

    expected, model = trained(), trained()
    options = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    optimizer = hvd.DistributedOptimizer(model.optimizer, **options)
    assert_same_bits(keras_state_of(optimizer)[-8:], expected.optimizer.variables[-8:])
    fit_whole(expected, batch=2 * BATCH)
    fit_shard(model, optimizer)
    assert_close(model.weights, expected.weights)
