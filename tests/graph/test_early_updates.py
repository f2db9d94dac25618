"""A large step is cut into calls that run during the backward pass, with the bits of one call."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_fusedopt as fo
from tests.helpers import assert_same_bits, in_mode, kept_operations, snapshot
from tf_fusedopt._graph import optimizer_in_backward

WIDTH, WORDS = 24, 31
KERNEL_BYTES = 4 * WIDTH * WIDTH
TOKENS = np.random.default_rng(0).integers(0, WORDS, (4, 5), np.int32)


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(optimizer_in_backward, "BUCKET_BYTES", KERNEL_BYTES + 200)


class Network(keras.Model):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.table = kind, layers.Embedding(WORDS, WIDTH)
        options = {"use_bias": kind != "unbiased"}
        if kind == "constrained":
            options |= {"kernel_constraint": "unit_norm", "kernel_regularizer": "l2"}
        self.hidden = [layers.Dense(WIDTH, "tanh", **options) for _ in range(4)]
        if kind == "attention":
            self.norm, self.attention = (
                layers.LayerNormalization(),
                layers.MultiHeadAttention(2, 12),
            )
        if kind == "recurrent":
            self.recurrent = layers.SimpleRNN(WIDTH, return_sequences=True)

    def call(self, tokens):
        x = self.table(tokens)
        for number, layer in enumerate(self.hidden):
            is_recomputed = self.kind == "recomputed" and layer.built
            x = tf.recompute_grad(layer)(x) if is_recomputed else layer(x)
            if number == 1 and self.kind == "attention":
                x += self.attention(self.norm(x), x)
            if number == 1 and self.kind == "recurrent":
                x = self.recurrent(x)
        if self.kind == "shared":
            x = self.hidden[0](x)
        return x @ tf.transpose(self.table.embeddings) if self.kind == "tied" else x


def step_of(kind="plain", **options):
    keras.utils.set_random_seed(0)
    model, optimizer = Network(kind), fo.FusedAdamW(0.1, implementation="native", **options)
    model(TOKENS)
    optimizer.build(model.trainable_weights)

    def step(tokens):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(tokens) - 1)) + sum(model.losses)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    return step, lambda: snapshot(model.weights, optimizer.variables)


def calls_in(function, stage="Update"):
    graph = function.get_concrete_function(tf.TensorSpec([None, 5], tf.int32)).graph
    return [op for op in graph.get_operations() if op.type == f"FusedOpt{stage}"]


KINDS = ["plain", "unbiased", "shared", "tied", "recomputed", "constrained", "attention"]


@pytest.mark.sweep(1)
@pytest.mark.parametrize("mode", ["graph", "xla"])
@pytest.mark.parametrize("kind", [*KINDS, "recurrent"])
def test_it_has_the_bits_of_one_call(kind, mode, monkeypatch):
    options = {"use_ema": True, "clipvalue": 0.01} if kind == "constrained" else {}
    results, counts = [], []
    for _ in range(2):
        step, state = step_of(kind, **options)
        traced = in_mode(mode, step)
        results.append([*(traced(TOKENS) for _ in range(3)), *state()])
        counts.append(len(calls_in(traced)))
        monkeypatch.setattr(optimizer_in_backward, "BUCKET_BYTES", 2**30)
    assert counts[0] >= 4 > counts[1] == 1
    assert_same_bits(*results)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("kind", KINDS)
def test_xla_copies_no_weight(kind):
    step, _ = step_of(kind)
    program = in_mode("xla", step).experimental_get_compiler_ir(TOKENS)(stage="optimized_hlo")
    entry = program[program.index("\nENTRY") :]
    assert entry.count("custom-call(") >= 4
    weights = set(re.findall(r"(%\S+) = f32\[\d\S* parameter\(", entry))
    assert len(weights) > 5
    assert not weights & set(re.findall(r" copy\((%[^)]+)\)", entry))


@pytest.mark.parametrize("stage", ["Update", "Accumulate"])
def test_the_first_call_waits_for_no_gradient_of_the_first_layers(stage):
    window = {"gradient_accumulation_steps": 2, "global_clipnorm": 1.0}
    calls = calls_in(tf.function(step_of(**window if stage == "Accumulate" else {})[0]), stage)

    def products_before(call):
        ends = type("Ends", (), {"control_outputs": [call], "outputs": []})
        names = [op.name for op in kept_operations(ends) if "MatMul" in op.type]
        return sum(name.startswith("gradient_tape") for name in names)

    assert products_before(calls[0]) <= 3
    assert products_before(calls[-1]) >= 7


@pytest.mark.parametrize("option", [{"global_clipnorm": 1.0}, {"skip_nonfinite": True}])
def test_a_step_that_needs_all_gradients_stays_one_call(option):
    assert len(calls_in(tf.function(step_of(**option)[0]))) == 1


def test_a_small_model_keeps_its_one_call(monkeypatch):
    monkeypatch.undo()
    assert len(calls_in(tf.function(step_of()[0]))) == 1


@pytest.mark.parametrize("hide", ["python", "handle"])
def test_a_read_that_tensorflow_cannot_order_keeps_the_one_call(hide):
    step, _ = step_of()
    weight = tf.Variable(1.0)

    def with_hidden_read(tokens):
        if hide == "python":
            value = tf.py_function(weight.read_value, [], tf.float32)
        else:
            value = tf.raw_ops.ReadVariableOp(resource=tf.identity(weight.handle), dtype=tf.float32)
        return value + step(tokens)

    assert len(calls_in(tf.function(with_hidden_read))) == 1


def test_a_custom_train_step_reads_old_weights_before_apply_and_new_ones_after(mode):
    class Custom(Network):
        def train_step(self, data):
            last = self.hidden[-1].kernel
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self(data[0]))
            gradients = tape.gradient(loss, self.trainable_weights)
            # This is known only at the end of the backward pass, long after that kernel's gradient.
            late = tf.reduce_sum(gradients[0].values) > 1e9
            before = tf.where(late, 0.0, last)[0, 0]
            self.optimizer.apply(gradients, self.trainable_weights)
            return {"before": before, "after": last[0, 0]}

    model = Custom("plain")
    model(TOKENS)
    start = float(model.hidden[-1].kernel[0, 0])
    model.compile(fo.FusedAdam(0.1), run_eagerly=mode == "eager", jit_compile=mode == "xla")
    logs = model.train_on_batch(TOKENS, TOKENS, return_dict=True)
    assert logs["before"] == start != logs["after"] == float(model.hidden[-1].kernel[0, 0])


@pytest.mark.filterwarnings("ignore:If this SavedModel holds a training step")
def test_under_xla_a_clipped_step_keeps_its_gradients_out_of_temporary_memory(
    monkeypatch, tmp_path
):
    monkeypatch.setattr("tf_fusedopt._graph.optimizer_in_backward.BUCKET_BYTES", 1)

    monkeypatch.setattr(
        "tf_fusedopt._backends.flat_buffer.MAX_SLICE_ELEMENTS", 0
    )  # So that it exports.

    def run():
        keras.utils.set_random_seed(0)
        held = tf.Module()
        held.weights = [tf.Variable(keras.random.normal((256, 256)) / 16) for _ in range(2)]
        held.optimizer = fo.FusedAdam(global_clipnorm=1.0)

        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.tanh(x @ held.weights[0]) @ held.weights[1])
            held.optimizer.apply(tape.gradient(loss, held.weights), held.weights)

        held.step, x = tf.function(step, jit_compile=True), tf.ones((2, 256))
        for _ in range(2):
            held.step(x)
        text = held.step.experimental_get_compiler_ir(x)(stage="optimized_hlo")
        results = text.partition("\n")[0].partition("->")[2].count("f32[256,256]")
        assert not re.search(r"f32\[256,256\]\S* copy\(", text)
        return held, results

    held, results = run()
    tf.saved_model.save(held, str(tmp_path))
    monkeypatch.setattr("tf_fusedopt._step.resident._MIN_ELEMENTS", 2**20)
    plain, plain_results = run()
    assert (results, plain_results) == (8, 6)  # Two weights and their four slots.
    assert_same_bits(held.weights, plain.weights)
