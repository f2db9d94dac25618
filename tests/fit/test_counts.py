"""A window equals the large batch, however its micro-batches differ."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import (
    assert_close,
    assert_same_bits,
    compile_options,
    in_mode,
    regression_data,
    small_model,
    snapshot,
)

CROSSENTROPY = keras.losses.SparseCategoricalCrossentropy
# Of each sentence. The micro-batches hold 3, 3 and 1 of them, and the first is all padding.
LENGTHS = [0, 0, 0, 5, 1, 2, 4]
TOKENS = np.random.default_rng(0).integers(1, 9, (7, 5)) * (np.arange(5) < np.c_[LENGTHS])
LABELS = TOKENS[:, ::-1] % 3
# Of each micro-batch: its tokens, and those of them whose label is not 1.
BOTH_COUNTS = np.add.reduceat(np.sum((TOKENS > 0) * (1 + (LABELS != 1)), axis=1), [0, 3, 6])


class Penalty(keras.layers.Layer):
    def call(self, x):
        self.add_loss(keras.ops.mean(x**2))
        return x

    def compute_mask(self, inputs, mask):
        return mask


def tagger(mask_zero=True, heads=1, middle=()):
    keras.utils.set_random_seed(0)
    x = tokens = keras.Input((None,), dtype="int32")
    for layer in (keras.layers.Embedding(9, 4, mask_zero=mask_zero), *middle):
        x = layer(x)
    outputs = [keras.layers.Dense(3, "softmax", kernel_regularizer="l2")(x) for _ in range(heads)]
    return keras.Model(tokens, outputs if heads > 1 else outputs[0])


def optimizer(window=3, **options):
    return fo.FusedSGD(0.5, 0.9, gradient_accumulation_steps=window, **options)


def trained(model, inner, loss, batch_size, y=LABELS, mode="graph", epochs=2, **options):
    model.compile(inner, loss, **compile_options(mode))
    model.fit(TOKENS, y, batch_size, epochs, verbose=0, shuffle=False, **options)
    return snapshot(model.weights)


def large_batch(model, loss, y=LABELS, **options):
    return trained(model, keras.optimizers.SGD(0.5, 0.9), loss, 7, y, "eager", **options)


def by_hand(model, loss, y, counts):
    """Each micro-batch's gradient, weighed by `counts`."""
    stock, weights = keras.optimizers.SGD(0.5, 0.9), model.trainable_weights
    model.compile(loss=loss)
    with tf.GradientTape() as tape:
        total = 0.0
        for start, count in zip((0, 3, 6), counts, strict=True):
            x, own = keras.tree.map_structure(lambda a, i=start: a[i : i + 3], (TOKENS, y))
            total += count / sum(counts) * model.compute_loss(x, own, model(x))
    stock.apply(tape.gradient(total, weights), weights)
    return model.weights


@pytest.mark.sweep(1)
def test_masks_count_by_their_elements(mode):
    ours = trained(tagger(), optimizer(), CROSSENTROPY(), 3, mode=mode)
    assert_close(ours, large_batch(tagger(), CROSSENTROPY()))


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("model", "loss", "options"),
    [
        ({"mask_zero": False}, "sparse_categorical_crossentropy", {}),
        ({"mask_zero": False}, CROSSENTROPY(ignore_class=0), {}),
        ({}, CROSSENTROPY(ignore_class=1), {}),
        ({}, CROSSENTROPY(reduction="mean_with_sample_weight"), {"sample_weight": TOKENS / 4}),
        ({"mask_zero": False}, CROSSENTROPY(), {"sample_weight": TOKENS / 4}),
        ({"heads": 2}, [CROSSENTROPY()] * 2, {"y": [LABELS, TOKENS % 3]}),
        ({"mask_zero": False}, lambda y, p: keras.ops.mean((p[..., 0] - y) ** 2), {}),
        (
            {"mask_zero": False, "heads": 2},
            [CROSSENTROPY(ignore_class=-1)] * 2,
            {"y": [np.where(TOKENS, LABELS, -1), np.where(TOKENS, TOKENS % 3, -1)]},
        ),
    ],
    ids=["samples", "ignored", "both masks", "weighted", "weights", "one mask", "scalar", "heads"],
)
def test_each_kind_of_mean_equals_the_large_batch(model, loss, options):
    ours = trained(tagger(**model), optimizer(), loss, 3, mode="eager", **options)
    assert_close(ours, large_batch(tagger(**model), loss, **options))


@pytest.mark.sweep(3)
@pytest.mark.parametrize("sums", [(1, 2, -1), (-1, 2, 1), (1, -3, 1), (1, 1, -2)])
def test_sample_weights_may_sum_below_zero(sums, implementation):
    def run(inner, batch_size):
        model = small_model()
        loss = keras.losses.MeanSquaredError(reduction="mean_with_sample_weight")
        model.compile(inner, loss, run_eagerly=True)
        weights = np.repeat(sums, 2).astype("float32")
        model.fit(*regression_data(6), batch_size, verbose=0, shuffle=False, sample_weight=weights)
        return model.weights

    ours = optimizer(implementation=implementation, global_clipnorm=1.0)
    assert_close(run(ours, 2), run(keras.optimizers.SGD(0.5, 0.9, global_clipnorm=1.0), 6))


@pytest.mark.parametrize(
    ("model", "loss", "counts"),
    [
        (lambda: tagger(heads=2), [CROSSENTROPY(), CROSSENTROPY(ignore_class=1)], BOTH_COUNTS),
        (lambda: tagger(middle=[Penalty()]), CROSSENTROPY(), [0, 8, 4]),
        (tagger, CROSSENTROPY(reduction="sum"), [1, 1, 1]),
    ],
    ids=["two counts", "add_loss", "sum"],
)
def test_other_losses_go_by_the_compiled_counts_and_a_sum_by_micro_steps(model, loss, counts):
    y = [LABELS] * 2 if isinstance(loss, list) else LABELS
    ours = trained(model(), optimizer(), loss, 3, y, "eager", epochs=1)
    assert_close(ours, by_hand(model(), loss, y, counts))


def test_sentences_of_other_lengths_in_train_on_batch():
    ours, expected = tagger(mask_zero=False), tagger(mask_zero=False)
    ours.compile(optimizer(2), CROSSENTROPY())
    ours.train_on_batch(TOKENS[3:5, :1], LABELS[3:5, :1])
    ours.train_on_batch(TOKENS[3:5, 1:], LABELS[3:5, 1:])
    expected.compile(keras.optimizers.SGD(0.5), CROSSENTROPY(), run_eagerly=True)
    expected.train_on_batch(TOKENS[3:5], LABELS[3:5])
    assert_close(ours.weights, expected.weights)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_loss_in_a_function_of_its_own_goes_by_samples(mode):
    model = tagger()
    model.compile(optimizer(), CROSSENTROPY(), **compile_options(mode))
    inner = tf.function(
        lambda y, p: keras.Model.compute_loss(model, y=y, y_pred=p), autograph=False
    )
    model.compute_loss = lambda x, y, y_pred, *_, **__: inner(y, y_pred)
    for start in (0, 3, 6):
        model.train_on_batch(TOKENS[start : start + 3], LABELS[start : start + 3])
    # A mask does not enter a function.
    assert_close(model.weights, large_batch(tagger(mask_zero=False), CROSSENTROPY(), epochs=1))


def test_a_custom_train_step_counts_only_by_the_compiled_loss():
    class Custom(keras.Model):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.own_loss(data[1], self(data[0]))
            self.optimizer.apply(
                tape.gradient(loss, self.trainable_weights), self.trainable_weights
            )
            return {}

    models = [Custom(each.input, each.output) for each in (tagger(), tagger())]
    models[0].own_loss = lambda y, p: models[0].compute_loss(y=y, y_pred=p)
    models[1].own_loss = lambda y, p: CROSSENTROPY()(y, p) + sum(models[1].losses)
    for model, counts in zip(models, ([0, 8, 4], [1, 1, 1]), strict=True):
        ours = trained(model, optimizer(), CROSSENTROPY(), 3, mode="eager", epochs=1)
        assert_close(ours, by_hand(tagger(), CROSSENTROPY(), LABELS, counts))


@pytest.mark.sweep(1)
@pytest.mark.parametrize("wrap", [lambda inner: inner, keras.optimizers.LossScaleOptimizer])
def test_replicas_equal_one_device_on_the_large_batch(wrap, mirrored):
    with mirrored.scope():
        model, outer = tagger(), wrap(optimizer(2))
    assert_close(trained(model, outer, CROSSENTROPY(), 4), large_batch(tagger(), CROSSENTROPY()))


def test_a_window_with_nothing_unmasked_still_decays(implementation):
    weight, inner = tf.Variable(1.0), optimizer(2, implementation=implementation)
    for _ in range(2):
        inner.apply([tf.constant(0.5)], [weight], count=0)
    assert float(weight) == 0.75


@pytest.mark.sweep(1)
def test_equal_counts_keep_the_bits_of_no_counts(mode):
    def run(count):
        weight, inner = tf.Variable(tf.zeros(50)), optimizer()
        step = in_mode(mode, lambda g: inner.apply([g], [weight], count=count))
        for gradient in np.random.default_rng(0).normal(size=(4, 50)):
            step(tf.constant(gradient, tf.float32))
        return snapshot([weight], inner.variables[:-1])

    assert_same_bits(run(7), run(None))


@pytest.mark.parametrize("cls", [fo.FusedSGD, fo.DGCMomentum, fo.DistributedFusedLAMB])
def test_a_custom_loop_gives_its_count(cls):
    def run(window, *steps):
        weight = tf.Variable([1.0, 2.0])
        options = {"min_size": 1, "sparsity": 0.5} if cls is fo.DGCMomentum else {}
        inner = cls(0.5, gradient_accumulation_steps=window, global_clipnorm=9.0, **options)
        outer = fo.LossScaleOptimizer(inner, 1.0)
        for gradient, count in steps:
            outer.apply([tf.constant(gradient)], [weight], count=count)
        return [weight, inner.grad_norm]

    assert_close(run(2, ([4.0, 0.0], 1), ([8.0, 4.0], np.int64(3))), run(None, ([7.0, 3.0], 5)))


@pytest.mark.parametrize("count", [-1, np.nan, np.inf, [1, 2], "3", True])
def test_a_bad_count_is_named_and_changes_nothing(count):
    inner = optimizer()
    with pytest.raises(ValueError, match="`count` must be"):
        inner.apply([tf.constant(1.0)], [tf.Variable(1.0)], count=count)
    assert not inner.built


@pytest.mark.sweep(2)
@pytest.mark.parametrize("route", ["keras", "weights", "checkpoint", "list"])
def test_an_open_window_keeps_its_count(route, tmp_path):
    first, second = tagger(), tagger()
    for model in (first, second):
        model.compile(optimizer(2), CROSSENTROPY(), run_eagerly=True)
    first.train_on_batch(TOKENS[3:6], LABELS[3:6])
    if route == "keras":
        first.save(tmp_path / "model.keras")
        second = keras.saving.load_model(tmp_path / "model.keras")
    elif route == "weights":
        first.save_weights(tmp_path / "model.weights.h5")
        second.optimizer.build(second.trainable_weights)
        second.load_weights(tmp_path / "model.weights.h5")
    elif route == "checkpoint":
        path = tf.train.Checkpoint(optimizer=first.optimizer).write(str(tmp_path / "saved"))
        tf.train.Checkpoint(optimizer=second.optimizer).read(path)
    else:
        second.optimizer.build(second.trainable_weights)
        second.optimizer.set_weights(snapshot(first.optimizer.variables))
    second.train_on_batch(TOKENS[6:], LABELS[6:])
    assert_close(second.weights, large_batch(tagger(), CROSSENTROPY(), epochs=1))


@pytest.mark.filterwarnings("error:Optimizer")
def test_a_list_without_counts_keeps_its_masters():
    weights = [keras.Variable([1.0], dtype="bfloat16") for _ in range(2)]
    first, second = optimizer(2), optimizer(2)
    for _ in range(2):
        first.apply([tf.constant([2.0**-12])], weights[:1])
    second.build(weights[1:])
    second.set_weights(snapshot(first.variables[:-1]))
    assert_same_bits(second.variables, first.variables)
