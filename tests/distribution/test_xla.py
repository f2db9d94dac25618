"""XLA under `MirroredStrategy`: in `fit`, and through `fo.jit_compile`."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests import devices
from tests.distribution.worlds import Mirrored
from tests.distribution.xla_scenarios import UNDER_A_STRATEGY, only_under_xla
from tests.helpers import (
    assert_close,
    assert_same_bits,
    copies,
    fit,
    on_replicas,
    regression_data,
    small_model,
)
from tf_fusedopt._compat import (
    tf_internals,
)
from tf_fusedopt._graph import randomness

NOTICE = "Switching XLA off"


@pytest.mark.sweep(1)
@pytest.mark.parametrize("scenario", UNDER_A_STRATEGY)
def test_mirrored(scenario, mirrored, tmp_path):
    scenario(Mirrored(mirrored, tmp_path))


def test_the_layer_that_proves_xla_cannot_run_without_it(mirrored):
    with mirrored.scope(), pytest.raises(tf.errors.InvalidArgumentError, match=r"not in \[0, 1\)"):
        fit(only_under_xla(small_model()), fo.FusedSGD())


@pytest.mark.filterwarnings("ignore:.*jit_compile")
def test_the_choice_is_that_of_one_such_device(mirrored, monkeypatch):
    def choice(optimizer, supports_jit=True, **options):
        with mirrored.scope():
            model = small_model()
            model.layers[0].supports_jit = supports_jit
            model.compile(optimizer(), "mse", **options)
        return model.jit_compile

    assert choice(fo.FusedSGD, jit_compile=True)
    assert not choice(fo.FusedSGD, jit_compile=True, run_eagerly=True)
    assert not choice(fo.FusedSGD, jit_compile=True, supports_jit=False)
    gpu = tf.config.PhysicalDevice("GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda *_: [gpu])
    assert not choice(fo.FusedSGD)  # These replicas are still CPUs.
    monkeypatch.setattr("tf_fusedopt._backends.interface.is_host", lambda device: False)
    assert choice(fo.FusedSGD)
    assert not choice(fo.FusedSGD, jit_compile=False)
    assert not choice(fo.FusedSGD, supports_jit=False)
    assert not choice(keras.optimizers.SGD)


@pytest.mark.long
def test_a_loaded_model_goes_on_with_xla(mirrored, tmp_path):
    expected = small_model()
    fit(expected, fo.FusedSGD(0.1, 0.9), epochs=2)
    with mirrored.scope():
        fit(model := only_under_xla(small_model()), fo.FusedSGD(0.1, 0.9), "xla", epochs=1)
        model.save(tmp_path / "model.keras")
        classes = {"OnlyUnderXla": type(model.layers[-1])}
        loaded = keras.models.load_model(tmp_path / "model.keras", classes)
    loaded.fit(*regression_data(), 8, verbose=0, shuffle=False)
    assert_close(loaded.weights, expected.weights)


@pytest.mark.long
@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_several_steps_in_an_execution(mode, mirrored):
    """An epoch's second execution is cut short."""
    expected, data = small_model(), regression_data()
    losses = fit(expected, fo.FusedSGD(0.1))["loss"]
    with mirrored.scope():
        model = only_under_xla(small_model()) if mode == "xla" else small_model()
        model.compile(fo.FusedSGD(0.1), "mse", jit_compile=mode == "xla", steps_per_execution=3)
    history = model.fit(*data, 8, 2, verbose=0, shuffle=False).history
    assert_close([*model.weights, history["loss"]], [*expected.weights, losses])
    assert_close(*([each.evaluate(*data, 8, verbose=0)] for each in (model, expected)))
    assert_close(*([each.train_on_batch(*data)] for each in (model, expected)))


def test_a_strategy_of_one_device():
    expected = small_model()
    fit(expected, fo.FusedSGD(0.1))
    with tf.distribute.MirroredStrategy([devices.SECOND]).scope():
        fit(model := only_under_xla(small_model()), fo.FusedSGD(0.1), "xla")
    assert_close(model.weights, expected.weights)


class ReadsTheNorm(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data) | {"norm": self.optimizer.grad_norm}


class LogsOnOneReplica(keras.Sequential):
    def train_step(self, data):
        if tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group):
            tf.py_function(lambda: None, [], [])
        return super().train_step(data)


class ReadsAPlainVariable(keras.Sequential):
    def train_step(self, data):
        return super().train_step((data[0] * self.plain[0](), data[1]))


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("cls", "reason"),
    [
        (ReadsTheNorm, "grad_norm' after `apply`"),
        (LogsOnOneReplica, "XLA cannot compile, EagerPyFunc"),
        (ReadsAPlainVariable, "uses 'plain', which lies on another device"),
    ],
)
def test_a_step_that_cannot_be_cut_trains_with_one_notice(cls, reason, mirrored, caplog):
    expected, plain = small_model(), tf.Variable(1.0, trainable=False, name="plain")
    fit(expected, fo.FusedSGD(global_clipnorm=9.0), validation_split=0.25)
    with mirrored.scope():
        model = cls([keras.Input((6,)), small_model()])
        model.plain = [plain.read_value]
        fit(model, fo.FusedSGD(global_clipnorm=9.0), "xla", validation_split=0.25)
    assert caplog.text.count(NOTICE) == 1
    assert reason in caplog.text
    assert not model.jit_compile
    assert_close(model.weights, expected.weights)


class Repeats(keras.layers.Layer):
    def __init__(self, bound):
        super().__init__()
        self.bound = bound

    def call(self, x):
        def body(i, value):
            return i + 1, tf.tanh(value)

        return tf.while_loop(lambda i, _: i < 3, body, (0, x), maximum_iterations=self.bound)[1]


class ChoosesByName(keras.Sequential):
    def train_step(self, data):
        return super().train_step((*data[:2], tf.cast(data[2] == "kept", tf.float32)))


@pytest.mark.sweep(1)
@pytest.mark.parametrize("reason", ["strings", "maximum_iterations", None])
def test_xla_has_a_kernel_for_each_op_but_may_refuse_the_step(reason, mirrored, caplog):
    def trained(jit_compile):
        cls = ChoosesByName if reason == "strings" else keras.Sequential
        bound = None if reason == "maximum_iterations" else 3
        model = cls([keras.Input((6,)), small_model(), Repeats(bound)])
        model.compile(fo.FusedSGD(0.1), "mse", jit_compile=jit_compile)
        names = [["kept", "dropped"] * 4] if reason == "strings" else []
        batches = tf.data.Dataset.from_tensors((*regression_data(8), *names))
        model.fit(batches, verbose=0, shuffle=False)
        return model

    expected = trained(False)
    with mirrored.scope():
        model = trained(True)
    assert model.jit_compile == (reason is None)
    assert caplog.text.count(NOTICE) == (reason is not None)
    assert reason is None or reason in caplog.text
    assert_close(model.weights, expected.weights)


class Trainer:
    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def step(self, x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((self.model(x) - y) ** 2) / 8
        self.is_whole = tf_internals.is_traced_for_xla(tf.compat.v1.get_default_graph())
        if loss < 0:  # For AutoGraph.
            x = -x
        weights = self.model.trainable_weights
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    compiled_step = fo.jit_compile(step)


LOOPS = {
    "given_to_run": lambda run, own: lambda *batch: run(own.compiled_step, batch),
    "in_a_function": lambda run, own: tf.function(lambda *batch: run(own.compiled_step, batch)),
    "called_on_a_replica": lambda run, own: tf.function(
        lambda *batch: run(lambda x, y: own.compiled_step(x, y) + 0, batch)
    ),
    "around_run": lambda run, own: fo.jit_compile(lambda *batch: run(own.step, batch)),
}


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("loop", "cls"),
    [*((each, fo.FusedSGD) for each in LOOPS), ("given_to_run", keras.optimizers.SGD)],
)
def test_a_custom_loop(loop, cls, mirrored, caplog):
    x, y = map(tf.constant, regression_data(8))
    expected = Trainer(small_model(), fo.FusedSGD(0.1, 0.9))
    with mirrored.scope():
        own = Trainer(only_under_xla(small_model()), cls(0.1, 0.9))
    step = LOOPS[loop](lambda *arguments: mirrored.run(*arguments), own)
    parts = [on_replicas(mirrored, tf.split(each, 2)) for each in (x, y)]
    for _ in range(2):
        assert_close([mirrored.reduce("SUM", step(*parts), None)], [expected.step(x, y)])
    assert_close(own.model.weights, expected.model.weights)
    assert own.is_whole == (cls is fo.FusedSGD)  # A stock one has collectives of its own.
    for weight in own.model.weights:
        assert_same_bits(copies(weight)[:1], copies(weight)[1:])
    assert NOTICE not in caplog.text


def test_a_loop_builds_the_model_and_the_optimizer_from_a_checkpoint(mirrored, tmp_path):
    def unbuilt():
        return keras.Sequential([keras.layers.Dense(7, "tanh"), keras.layers.Dense(2)])

    x, y = map(tf.constant, regression_data(8))
    expected = Trainer(small_model(), fo.FusedSGD(0.1, 0.9))
    expected.step(x, y)
    path = tf.train.Checkpoint(optimizer=expected.optimizer).write(str(tmp_path / "state"))
    parts = [on_replicas(mirrored, tf.split(each, 2)) for each in (x, y)]
    with mirrored.scope():
        own, new = Trainer(small_model(), fo.FusedSGD(0.1, 0.9)), Trainer(unbuilt(), fo.FusedSGD())
    own.model.set_weights(expected.model.get_weights())
    tf.train.Checkpoint(optimizer=own.optimizer).read(path)
    expected.step(x, y)
    for each in (own, new):
        mirrored.run(each.compiled_step, parts)
        assert each.is_whole
        for variable in (*each.model.weights, *each.optimizer.variables):
            assert_same_bits(copies(variable)[:1], copies(variable)[1:])
    assert_close(own.model.weights, expected.model.weights)


def test_other_functions_of_a_strategy_keep_autograph(mirrored):
    fo.jit_compile(lambda: None)

    def magnitude(x):
        if x < 0:
            x = -x
        return x

    results = tf.function(lambda x: mirrored.run(magnitude, (x,)))(tf.constant(-2.0))
    assert_close(mirrored.experimental_local_results(results), [2, 2])


def test_without_replicas_it_compiles_the_whole_step():
    x, y = map(tf.constant, regression_data(8))
    expected = Trainer(small_model(), fo.FusedSGD(0.1))
    own = Trainer(only_under_xla(small_model()), fo.FusedSGD(0.1))
    assert_close([own.compiled_step(x, y)], [expected.step(x, y)])
    assert_close(own.model.weights, expected.model.weights)


@pytest.mark.parametrize("dtype", [tf.float32, tf.float16, tf.bfloat16])
def test_xla_draws_what_tensorflow_draws(dtype):
    def draw(seed):
        kinds = tf.random.stateless_uniform, tf.random.stateless_normal
        return [tf.cast(each([3, 37], seed, dtype=dtype) + 0, tf.float64) for each in kinds]

    @tf.function(jit_compile=True)
    def compiled(seed):
        drawn = draw(seed)
        randomness.draw_as_without_xla()
        return drawn

    (uniform, normal), expected = compiled(tf.constant([5, 9])), draw([5, 9])
    assert_same_bits([uniform], expected[:1])
    np.testing.assert_allclose(normal, expected[1], rtol=0 if dtype.size == 4 else 2**-7, atol=1e-5)
