"""Which variables take Muon's step, and how each is seen."""

import logging
import pickle
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_fusedopt as fo
from tests.helpers import assert_same_bits, snapshot


def views_in(optimizer):
    """The shape of each matrix, by the last two parts of its variable's path."""
    built = optimizer._engine.built
    return {
        "/".join(variable.path.split("/")[-2:]): matrix.shape
        for variable, matrix in zip(built.variables, built.layout.matrices, strict=True)
        if matrix
    }


def views(model, optimizer=None):
    optimizer = optimizer or fo.Muon()
    model.compile(optimizer, "mse")
    optimizer.build(model.trainable_weights)
    return views_in(optimizer)


def without_a_model(model):
    optimizer = fo.Muon()
    optimizer.build(model.trainable_weights)
    return views_in(optimizer)


def stack(shape, *hidden):
    return keras.Sequential([keras.Input(shape), *hidden, layers.Dense(5, name="last")])


LAYERS = {
    "dense": ((6,), lambda: layers.Dense(7, name="x"), {"x/kernel": (6, 7)}),
    "thin": ((3,), lambda: layers.Dense(7, name="x"), {}),
    "conv1d": ((9, 5), lambda: layers.Conv1D(6, 3, name="x"), {"x/kernel": (15, 6)}),
    "conv2d": ((9, 9, 1), lambda: layers.Conv2D(6, 3, name="x"), {"x/kernel": (9, 6)}),
    "transposed": (
        (4, 4, 5),
        lambda: layers.Conv2DTranspose(6, 2, name="x"),
        {"x/kernel": (20, 6)},
    ),
    "depthwise": ((9, 9, 8), lambda: layers.DepthwiseConv2D(3, depth_multiplier=4), {}),
    "by_groups": ((9, 9, 8), lambda: layers.Conv2D(8, 3, groups=8), {}),
    "separable": (
        (9, 9, 8),
        lambda: layers.SeparableConv2D(6, 3, name="x"),
        {"x/pointwise_kernel": (8, 6)},
    ),
    "lstm": (
        (3, 5),
        lambda: layers.LSTM(4),
        {"lstm_cell/kernel": (5, 16), "lstm_cell/recurrent_kernel": (4, 16)},
    ),
    "gru": (  # Its bias has two axes.
        (3, 5),
        lambda: layers.GRU(4),
        {"gru_cell/kernel": (5, 12), "gru_cell/recurrent_kernel": (4, 12)},
    ),
    "ndh": (
        (3, 7),
        lambda: layers.EinsumDense("btd,ndh->btnh", (3, 4, 5), bias_axes="nh", name="x"),
        {"x/kernel": (7, 20)},
    ),
    "ellipsis": (
        (3, 7),
        lambda: layers.EinsumDense("...x,yx->...y", 6, name="x"),
        {"x/kernel": (7, 6)},
    ),
    "table": ((3,), lambda: layers.Embedding(9, 8), {}),
    "norm": ((6, 6), lambda: layers.LayerNormalization(axis=(1, 2)), {}),
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_layer(name):
    shape, layer, expected = LAYERS[name]
    assert views(stack(shape, layer())) == expected


def attention_model():
    inputs = keras.Input((3, 8))
    x = inputs + layers.MultiHeadAttention(4, 5)(inputs, inputs)
    x = layers.Conv1DTranspose(6, 2)(layers.DepthwiseConv1D(1)(x))
    return keras.Model(inputs, layers.Dense(5)(x))


def test_attention_and_its_biases():
    found = views(attention_model())
    assert [found.pop(f"{name}/kernel") for name in ("query", "key", "value")] == [(8, 20)] * 3
    assert list(found.values()) == [(20, 8), (16, 6)]


def test_without_a_model_the_names_agree_with_the_layers():
    model = attention_model()
    assert without_a_model(model) == views(model)


def test_without_a_model_an_unnamed_matrix_takes_the_step():
    optimizer = fo.Muon()
    optimizer.build([tf.Variable(tf.zeros(shape)) for shape in ([4, 5], [20], [2, 3, 4], [3, 9])])
    matrices = optimizer._engine.built.layout.matrices
    assert [matrix and matrix.shape for matrix in matrices] == [(4, 5), None, (6, 4), None]


def test_every_output_has_a_head():
    inputs = keras.Input((6,))
    first = layers.Dense(7, name="first")(inputs)
    early = layers.Dense(4, "softmax", name="early")(first)
    late = layers.Dense(4, name="late")(layers.Dense(8, name="second")(first))
    model = keras.Model({"x": inputs}, {"a": early, "b": layers.LayerNormalization()(late)})
    assert set(views(model)) == {"first/kernel", "second/kernel"}


def test_a_frozen_head_is_still_the_head():
    model = stack((6,), layers.Dense(7, name="x"))
    model.layers[-1].trainable = False
    assert set(views(model)) == {"x/kernel"}


@keras.saving.register_keras_serializable("tests")
class HeadFirst(keras.Model):
    """Its head is made first, and it keeps a tensor of its call."""

    def __init__(self, tied=False, **options):
        super().__init__(**options)
        self.tied, self.calls = tied, 0
        self.out = None if tied else layers.Dense(9, name="out")
        self.table = layers.Embedding(9, 6)
        self.up, self.down = layers.Dense(7, name="up"), layers.Dense(6, name="down")

    def call(self, tokens):
        tf.gather(tf.range(9), tokens)  # This needs integers.
        x = self.table(tokens)
        self.hidden = x = x + self.down(self.up(x))
        self.calls += 1
        return x @ tf.transpose(self.table.embeddings) if self.tied else self.out(x)

    def get_config(self):
        return super().get_config() | {"tied": self.tied}


TOKENS = np.arange(24).reshape(8, 3) % 9, np.ones((8, 3, 9), "float32")


@pytest.mark.sweep(2)
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("eagerly", [False, True])
def test_a_subclassed_model_that_fit_builds(tied, eagerly):
    model = HeadFirst(tied)
    model.compile(fo.Muon(), "mse", run_eagerly=eagerly)
    model.fit(*TOKENS, verbose=0)
    assert set(views_in(model.optimizer)) == {"up/kernel", "down/kernel"}


def test_looking_for_the_head_leaves_the_model_as_it_was():
    model = HeadFirst()
    model(TOKENS[0])
    hidden, calls = model.hidden, model.calls
    assert set(views(model)) == {"up/kernel", "down/kernel"}
    assert (model.hidden is hidden, model.calls) == (True, calls)
    assert not tf.config.functions_run_eagerly()


def test_a_call_in_a_function_of_its_own():
    class Decorated(HeadFirst):
        call = tf.function(HeadFirst.call)

    model = Decorated()
    before = model(TOKENS[0])
    assert set(views(model)) == {"up/kernel", "down/kernel"}
    assert_same_bits([model(TOKENS[0])], [before])


class Auxiliary(keras.Model):
    """It has one more head in training, a layer only for inference, and inputs of three dtypes."""

    def __init__(self):
        super().__init__()
        self.out, self.aside, self.later = (layers.Dense(5, name=n) for n in ("out", "aside", "z"))
        self.hidden, self.norm, self.cache = (
            layers.Dense(7, name="x"),
            layers.BatchNormalization(),
            {},
        )

    def call(self, inputs, training):
        values, order, keeps = inputs
        x = tf.where(keeps, tf.gather(values, order, batch_dims=1), 0)
        self.cache["x"] = x = self.norm(self.hidden(x))
        self.add_loss(tf.reduce_sum(x))
        return (self.out(x), self.aside(x)) if training else self.later(self.out(x))


def test_the_model_is_traced_as_in_training():
    model, ones = Auxiliary(), tf.ones((2, 6))
    model((ones, tf.cast(ones, "int32"), ones > 0), training=True)
    cached, weights = model.cache["x"], snapshot(model.weights)
    assert set(views(model)) == {"x/kernel"}
    assert (model.cache["x"] is cached, len(model.losses)) == (True, 1)
    assert_same_bits(model.weights, weights)


def test_a_guess_at_the_head_is_named(caplog):
    class Eager(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [layers.Dense(7, name=name) for name in ("x", "y")]

        def build(self, _):
            for part in self.parts:
                part.build((None, 7))

        def call(self, x):
            return self.parts[1](self.parts[0](x.numpy()))

    model = Eager()
    model(tf.ones((2, 7)))
    with caplog.at_level(logging.WARNING, "tf_fusedopt"):
        assert set(views(model)) == {"x/kernel"}
    assert "y/kernel', is taken for the head" in caplog.text


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="It is new in Keras.")
def test_a_part_of_a_multi_optimizer_sees_the_whole_model():
    model, muon, other = stack((6,), layers.Dense(7, name="x")), fo.Muon(), fo.FusedSGD()
    choose = lambda variable: other if "last" in variable.path else muon  # noqa: E731
    model.compile(keras.optimizers.MultiOptimizer(choose), "mse")
    model.optimizer.build(model.trainable_weights)
    assert set(views_in(muon)) == {"x/kernel"}


def test_a_model_with_no_call_and_optimizers_in_attributes():
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [stack((6,), layers.Dense(7, name=name)) for name in ("one", "other")]
            self.steppers, self.built = [fo.Muon(), fo.Muon()], True

        def train_step(self, x):
            for part, optimizer in zip(self.parts, self.steppers, strict=True):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_sum(part(x))
                optimizer.apply(tape.gradient(loss, part.weights), part.weights)
            return {"loss": loss}

    model = Pair()
    model.compile(run_eagerly=True)
    model.fit(np.ones((2, 6), "float32"), verbose=0)
    assert [set(views_in(each)) for each in model.steppers] == [{"one/kernel"}, {"other/kernel"}]


@pytest.mark.long
@pytest.mark.parametrize("name", ["ResNet50", "EfficientNetB0"])
def test_an_application_keeps_only_its_head_and_its_depthwise_kernels_for_adamw(name):
    model = getattr(keras.applications, name)(weights=None)
    expected = {
        f"{layer.name}/kernel": (np.prod(layer.kernel.shape[:3]), layer.filters)
        for layer in model.layers
        if type(layer) is layers.Conv2D
    }
    assert len(expected) == {"ResNet50": 53, "EfficientNetB0": 65}[name]
    assert views(model) == expected


def test_lora_takes_adamw_with_a_notice_unless_a_group_asks(caplog):
    model = stack((6,), layers.Dense(7, name="x", lora_rank=4))
    with caplog.at_level(logging.WARNING, "tf_fusedopt"):
        assert views(model) == {}
    assert "all take AdamW's step" in caplog.text
    optimizer = fo.Muon()
    optimizer.add_group(var_names=["lora"], rule="muon")
    assert list(views(model, optimizer).values()) == [(6, 4), (4, 7)]


def overridden():
    keras.utils.set_random_seed(0)
    model = stack((6,), layers.Dense(8, name="x"), layers.Reshape((2, 4)), layers.Conv1D(4, 2))
    optimizer = fo.Muon(0.1)
    optimizer.add_group(var_names=["kernel"], rule="adamw")
    optimizer.add_group([model.layers[-1].kernel], rule="muon")
    optimizer.add_group([model.layers[2].kernel], fan_in_axes=(-1, 0), weight_decay_scale=0.5)
    model.compile(optimizer, "mse", run_eagerly=True)
    return model


DATA = np.linspace(0, 1, 24).reshape(4, 6), np.ones((4, 1, 5))


def test_groups_override_the_choice_and_the_summary_shows_it():
    model = overridden()
    model.fit(*DATA, verbose=0)
    assert list(views_in(model.optimizer).values()) == [(8, 4), (4, 5)]
    rows = [" ".join(row.split()) for row in model.optimizer.summary(None).splitlines()]
    assert " adamw native" in rows[2]
    assert "muon on [8, 4], fan-in axes [0, 2]" in rows[4]
    assert ("weight_decay 0.004" in rows[2], "weight_decay 0.002" in rows[4]) == (True, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": "sgd"}, "`rule` must be one of"),
        ({"rule": "adamw", "fan_in_axes": 0}, "takes no `fan_in_axes`"),
        ({"fan_in_axes": "0"}, "an axis, or a list of axes"),
        ({"fan_in_axes": []}, "an axis, or a list of axes"),
        ({"fan_in_axes": [0, 1]}, "does not fit variable '.*x/kernel'"),
        ({"fan_in_axes": 2}, "does not fit variable"),
        ({"fan_in_axes": [0, -2]}, "does not fit variable"),
        ({"var_names": "bias", "rule": "muon"}, "makes a matrix of variable '.*x/bias'"),
    ],
)
def test_a_bad_group_is_refused(options, message):
    optimizer = fo.Muon()
    with pytest.raises(ValueError, match=message):
        optimizer.add_group(**{"var_names": "kernel"} | options)
        views(stack((6,), layers.Dense(7, name="x")), optimizer)
    assert not optimizer.built


def test_another_optimizer_takes_no_rule():
    with pytest.raises(ValueError, match="FusedAdamW takes no `rule`"):
        fo.FusedAdamW().add_group(var_names="kernel", rule="adamw")


def chosen_by_names():
    """Built before `compile`, it takes the first kernel for a hidden one, and not the second."""
    keras.utils.set_random_seed(0)
    inputs = keras.Input((6,))
    model = keras.Model(inputs, (layers.Dense(5)(inputs) + layers.Dense(5)(inputs))[:, None])
    optimizer = fo.Muon(0.1)
    optimizer.build(model.trainable_weights)
    model.compile(optimizer, "mse", run_eagerly=True)
    return model


@pytest.mark.sweep(3)
@pytest.mark.parametrize("build", [overridden, chosen_by_names])
@pytest.mark.parametrize("way", ["keras", "pickle", "weights", "checkpoint"])
def test_the_choice_is_saved(build, way, tmp_path):
    model = build()
    model.fit(*DATA, verbose=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Skipping")
        if way == "keras":
            model.save(tmp_path / "model.keras")
            loaded = keras.saving.load_model(tmp_path / "model.keras")
        elif way == "pickle":
            loaded = pickle.loads(pickle.dumps(model))
        else:
            loaded = build()
            if build is chosen_by_names:
                loaded.compile(fo.Muon(0.1), "mse", run_eagerly=True)
            if way == "weights":
                model.save_weights(tmp_path / "model.weights.h5")
                loaded.load_weights(tmp_path / "model.weights.h5")
            else:
                path = tf.train.Checkpoint(model).save(tmp_path / "checkpoint")
                tf.train.Checkpoint(loaded).restore(path)
        for each in (model, loaded):
            each.fit(*DATA, initial_epoch=1, epochs=2, shuffle=False, verbose=0)
    assert type(loaded.optimizer) is fo.Muon
    assert_same_bits(snapshot(loaded.weights), snapshot(model.weights))


def test_state_of_another_choice_is_not_taken_for_ours(tmp_path):
    """AdamW's first moment has the name and the shape of Muon's momentum."""
    saved, model = (stack((6,), layers.Dense(7, name="x")) for _ in range(2))
    optimizer = fo.Muon()
    optimizer.add_group(var_names="kernel", rule="adamw")
    views(saved, optimizer), views(model)
    saved.save_weights(tmp_path / "model.weights.h5")
    with pytest.warns(UserWarning, match="another rule or other `fan_in_axes` for .*x/kernel"):
        model.load_weights(tmp_path / "model.weights.h5")


def test_the_twin_says_once_that_most_kernels_miss_its_step(caplog):
    with caplog.at_level(logging.WARNING, "tf_fusedopt"):
        for model in (stack((6,), layers.Dense(7)), attention_model()):
            optimizer = fo.FusedMuon()
            for _ in range(2):
                optimizer.apply(list(map(tf.ones_like, model.weights)), model.weights)
    (record,) = caplog.records
    assert "5 of the 6 kernels" in record.getMessage()
