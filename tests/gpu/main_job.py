"""A transformer under `mixed_float16`, with a clip and 8-bit state, beside the CPU's run."""

import functools

import keras
import numpy as np
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import snapshot

VOCABULARY, LENGTH, WIDTH, BATCH, STEPS = 128, 8, 32, 4, 4
CLIP = 0.5
_TEXT = np.random.default_rng(0).zipf(1.3, (BATCH * STEPS, LENGTH + 1)) % VOCABULARY
DATA = np.int32(_TEXT[:, :-1]), np.int32(_TEXT[:, 1:])


def transformer():
    keras.config.set_dtype_policy("mixed_float16")
    keras.utils.set_random_seed(0)
    layers, tokens = keras.layers, keras.Input((LENGTH,), dtype="int32")
    x = layers.Embedding(VOCABULARY, WIDTH)(tokens)
    normal = layers.LayerNormalization()(x)
    attention = layers.MultiHeadAttention(2, WIDTH // 2, use_bias=False, flash_attention=False)
    x += attention(normal, normal, use_causal_mask=True)
    x += layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "gelu")(layers.LayerNormalization()(x)))
    return keras.Model(tokens, layers.Dense(VOCABULARY, dtype="float32")(x))


def compiled(distributed=lambda optimizer: optimizer, **options):
    model, optimizer = transformer(), fo.FusedAdamW(1e-3, global_clipnorm=CLIP, state_dtype="int8")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(distributed(optimizer), loss, **options)
    return model


def flat(model):
    return np.concatenate([each.ravel() for each in snapshot(model.weights)])


@functools.cache
def _on_the_cpu():
    with tf.device("CPU:0"):
        model = compiled(jit_compile=False)
        start = flat(model)
        history = model.fit(*DATA, BATCH, 2, verbose=0, shuffle=False).history
    assert all("CPU" in each.value.device for each in model.weights)
    return start, flat(model), history["loss"], float(model.optimizer.grad_norm)


def train_beside_the_cpu(world, **options):
    """Returns the model after two epochs."""
    with world.scope():
        model = compiled(*[world.distributed] * (world.size > 1), **options)
    losses = world.fit(model, DATA, BATCH, 2).history["loss"]
    start, expected, expected_losses, norm = _on_the_cpu()

    assert all("GPU" in each.value.device for each in model.weights)
    summary = model.optimizer.summary(None)
    assert summary.count("int8") >= 4 and "portable" not in summary
    assert snapshot([model.optimizer.iterations]) == [2 * STEPS]
    assert losses[1] < losses[0] - 0.1
    assert norm > CLIP
    # The products are in float16, whose roundings differ between the devices.
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-4)
    np.testing.assert_allclose(snapshot([model.optimizer.grad_norm]), norm, rtol=2e-3)
    assert np.linalg.norm(flat(model) - expected) < 0.02 * np.linalg.norm(expected - start)
    world.assert_alike(model.weights)
    return model
