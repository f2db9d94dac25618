"""XLA compiles a step up to its exchange, or the step runs without it and says why."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from tests.distribution.xla_scenarios import OnlyUnderXla
from tests.helpers import assert_close, regression_data, small_model
from tests.horovod.on_rank import (
    BATCH,
    RANK,
    SIZE,
    assert_alike_on_all_ranks,
    fit_shard,
    fit_whole,
    randomize,
    without_input,
)
from tests.overlap import batch, deep_model, step_of

NOTICE = "Switching XLA off"


def only_under_xla(model):
    return keras.Sequential([keras.Input((6,)), model, OnlyUnderXla()])


def test_that_layer_cannot_run_without_xla():
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"not in \[0, 1\)"):
        fit_whole(only_under_xla(small_model()), "sgd")


WINDOW = {"gradient_accumulation_steps": 2}
OPTIMIZERS = {
    "fused": lambda: fo.LossScaleOptimizer(fo.FusedAdamW(0.01, global_clipnorm=0.5, **WINDOW), 8),
    "stock": lambda: fo.LossScaleOptimizer(keras.optimizers.SGD(0.1, 0.9, **WINDOW), 8),
    "dgc": lambda: fo.LossScaleOptimizer(fo.DGCMomentum(sparsity=0.8, min_size=20, **WINDOW), 8),
    "sharded": lambda: fo.LossScaleOptimizer(fo.DistributedFusedLAMB(0.01, **WINDOW), 8),
}


@pytest.mark.sweep(1)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_fit_runs_compiled_with_accumulation_and_an_overflow(kind, caplog):
    x, y = regression_data(6 * BATCH)
    x[2 * BATCH + 1] = np.inf
    expected, model = small_model("l2"), only_under_xla(randomize(small_model("l2")))
    fit_shard(expected, hvd.DistributedOptimizer(OPTIMIZERS[kind]()), data=(x, y))
    fit_shard(model, hvd.DistributedOptimizer(OPTIMIZERS[kind]()), "xla", (x, y))
    assert_close(model.weights, expected.weights)
    assert_alike_on_all_ranks(model.weights)
    assert (int(model.optimizer.iterations), float(model.optimizer.dynamic_scale)) == (2, 4)
    assert kind == "stock" or "fused  " in model.optimizer.summary(None)
    assert model.jit_compile
    assert NOTICE not in caplog.text


def test_plain_compile_needs_no_callback(caplog):
    expected, model = small_model("l1"), only_under_xla(small_model("l1"))
    history = fit_whole(expected, keras.optimizers.SGD(0.1))
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1))
    model.compile(optimizer, "mse", jit_compile=True, steps_per_execution=2)
    x, y = regression_data(4 * BATCH)
    own = model.fit(x[RANK::SIZE], y[RANK::SIZE], BATCH // SIZE, verbose=0, shuffle=False).history
    assert_close(model.weights, expected.weights)
    assert_close([np.mean(hvd.allgather_object(own["loss"]))], history["loss"])
    assert_close([model.evaluate(x, y, 48, verbose=0)], [expected.evaluate(x, y, 48, verbose=0)])
    assert NOTICE not in caplog.text


def test_a_model_that_gets_its_weights_in_the_compiled_step():
    expected, model = without_input(0), without_input(RANK)
    fit_whole(expected, fo.FusedSGD(0.1))
    fit_shard(model, hvd.DistributedOptimizer(fo.FusedSGD(0.1)), "xla")
    assert model.jit_compile
    assert_close(model.weights, expected.weights)


def test_a_custom_loop_with_sparse_gradients(caplog):
    expected, model = deep_model(), deep_model()
    optimizer = hvd.DistributedOptimizer(fo.FusedSGD(0.1, 0.9))
    compiled = keras.Sequential([keras.Input((), dtype="int32"), model, OnlyUnderXla()])

    @hvd.jit_compile(input_signature=[tf.TensorSpec([None], tf.int32)])
    def step(x):
        step_of(compiled, optimizer)(x)
        if x[0] < 0:  # For AutoGraph.
            x = -x
        return {"rate": optimizer.learning_rate + 0, "x": x}

    whole = step_of(expected, fo.FusedSGD(0.1, 0.9))
    for number in range(2):
        assert_close([step(batch([number, RANK]))["rate"]], [0.1])
        whole(tf.concat([batch([number, rank]) for rank in range(SIZE)], 0))
    assert_close(model.weights, expected.weights)
    assert "rows, gathered" in optimizer.summary(None)
    assert NOTICE not in caplog.text


def reads_the_weight(apply, weight, optimizer):
    apply()
    return weight + 0


def changes_the_rate(apply, weight, optimizer):
    apply()
    optimizer.learning_rate.assign(optimizer.learning_rate / 2)


def applies_in_a_function(apply, weight, optimizer):
    tf.function(apply)()


def logs_on_one_rank(apply, weight, optimizer):
    if RANK == 0:
        tf.py_function(lambda: None, [], [])
    apply()


def applies_twice(apply, weight, optimizer):
    """Both gradients are of the first weight, also the regularizer's."""
    apply(times=2)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (reads_the_weight, "uses 'w' after `apply`"),
        (changes_the_rate, "learning_rate' after `apply`"),
        (applies_in_a_function, "another `tf.function`"),
        (logs_on_one_rank, None if RANK else "XLA cannot compile, EagerPyFunc"),
        (applies_twice, None),
    ],
    ids=lambda value: getattr(value, "__name__", ""),  # The same on every rank.
)
def test_a_step_means_what_it_does_without_xla(script, reason, caplog):
    def run(wrap):
        weight = keras.Variable([1.0, 2.0], name="w")
        weight.regularizer = keras.regularizers.L2(0.5)
        optimizer = hvd.DistributedOptimizer(fo.FusedSGD(0.25))

        def step(x):
            def apply(times=1):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_sum(x) * weight[0] + weight.regularizer(weight)
                gradients = tape.gradient(loss, [weight])
                for _ in range(times):
                    optimizer.apply(gradients, [weight])

            return script(apply, weight, optimizer)

        step = wrap(step)
        sizes = (1, 2) if script is reads_the_weight else (1, 1)  # A second trace says no more.
        results = [step(tf.fill([size], RANK + 1.0)) for size in sizes]
        return [weight, *(each for each in results if each is not None)]

    assert_close(run(hvd.jit_compile(autograph=False)), run(lambda step: step))
    assert caplog.text.count(NOTICE) == bool(reason)
    assert (reason or "") in caplog.text


@pytest.mark.long
def test_fit_gives_one_notice_for_a_step_that_cannot_be_split(caplog):
    class Logging(keras.Sequential):
        def train_step(self, data):
            return super().train_step(data) | {"norm": self.optimizer.grad_norm}

    expected, model = small_model(), Logging([keras.Input((6,)), randomize(small_model())])
    fit_whole(expected, fo.FusedSGD(global_clipnorm=9.0))
    history = fit_shard(model, hvd.DistributedOptimizer(fo.FusedSGD(global_clipnorm=9.0)), "xla")
    assert caplog.text.count(NOTICE) == 1
    assert "grad_norm' after `apply`" in caplog.text
    assert not model.jit_compile
    assert_close(
        [*model.weights, *history["norm"]], [*expected.weights, expected.optimizer.grad_norm]
    )


def test_bad_arguments():
    with pytest.raises(ValueError, match="plain Python function"):
        hvd.jit_compile(tf.function(lambda: None))
    with pytest.raises(ValueError, match="takes no `jit_compile`"):
        hvd.jit_compile(jit_compile=False)
