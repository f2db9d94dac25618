"""The default model of the `compare` command and of the benchmarks.

It is a typical causal transformer, with masked padding and tied embeddings.
"""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
from keras import layers, ops

WORDS, TOKENS = 8192, 64  # The vocabulary's size, and the sequence length.
_HEAD_WIDTH = 64


class _Positions(layers.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.supports_masking = True

    def build(self, shape: tuple[int, ...]) -> None:
        self.table = self.add_weight(shape[1:], "random_normal", name="table")

    def call(self, inputs: Any) -> Any:
        return inputs + self.table


class _TiedHead(layers.Layer):
    def __init__(self, embedding: layers.Embedding) -> None:
        super().__init__()
        self.embedding, self.supports_masking = embedding, True

    def call(self, inputs: Any) -> Any:
        logits = ops.einsum("btd,wd->btw", inputs, self.embedding.embeddings)
        return ops.cast(logits, "float32")


def decoder(width: int, blocks: int, words: int = WORDS) -> keras.Model:
    """Builds a model that returns logits, under the global dtype policy."""
    tokens = keras.Input((TOKENS,), dtype="int32")
    embedding = layers.Embedding(words, width, mask_zero=True)
    x = _Positions()(embedding(tokens))
    for _ in range(blocks):
        normalized = layers.LayerNormalization()(x)
        attention = layers.MultiHeadAttention(max(width // _HEAD_WIDTH, 1), _HEAD_WIDTH)
        x = layers.Add()([x, attention(normalized, normalized, use_causal_mask=True)])
        hidden = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x))
        x = layers.Add()([x, layers.Dense(width)(hidden)])
    return keras.Model(tokens, _TiedHead(embedding)(layers.LayerNormalization()(x)))


def sentences(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns random tokens and their next-token targets: Zipf-distributed, and padded with 0."""
    random = np.random.default_rng(0)
    tokens = np.minimum(random.zipf(1.2, (count, TOKENS + 1)), WORDS - 1).astype("int32")
    # Each sentence fills at least half of the sequence, and the rest is padding.
    tokens[np.arange(TOKENS + 1) > random.integers(TOKENS // 2, TOKENS + 1, (count, 1))] = 0
    return tokens[:, :-1], tokens[:, 1:]
