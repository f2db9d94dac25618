"""The steps that are timed. Each case gives its contestants, by name."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import torch

import tf_fusedopt as fo
from benchmarks.floor import floor
from benchmarks.timing import Step

Shapes = Sequence[tuple[int, ...]]
Contestants = dict[str, Step]
MakeStep = Callable[[keras.optimizers.Optimizer], Step]

_NATIVE: dict[str, Any] = {"implementation": "native"}


@functools.cache
def shapes_of(application: str) -> Shapes:
    """Of a model in `keras.applications`, or of "BERT-base"."""
    if application == "BERT-base":
        width, norm = 768, [(768,)] * 2
        attention = [(width, width), (width,)] * 4
        feed_forward = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
        embeddings = [(30522, width), (512, width), (2, width), *norm]
        return [*embeddings, *[*attention, *norm, *feed_forward, *norm] * 12, *attention[:2]]
    with keras.StatelessScope(initialize_variables=False):
        model = getattr(keras.applications, application)(weights=None)
    return [tuple(weight.shape) for weight in model.trainable_weights]


def _random(shapes: Shapes, seed: int) -> list[np.ndarray]:
    random = np.random.default_rng(seed)
    return [0.05 * random.standard_normal(shape, np.float32) for shape in shapes]


def _keras_and_ours(
    make_step: MakeStep, stock: Callable[[], Any] | None, ours: Callable[[], Any]
) -> Contestants:
    return {
        name + (", XLA" if jit_compile else ""): tf.function(
            make_step(make()), jit_compile=jit_compile, autograph=False
        )
        for name, make in (("Keras", stock), ("Fused", ours))
        if make is not None
        for jit_compile in (False, True)
    }


def dense_step(
    shapes: Shapes, seed: int = 1, before_build: Callable[[list[Any]], None] | None = None
) -> MakeStep:
    def make(optimizer: keras.optimizers.Optimizer) -> Step:
        variables = [keras.Variable(values) for values in _random(shapes, 0)]
        gradients = [tf.constant(values) for values in _random(shapes, seed)]
        if before_build:
            before_build(variables)
        optimizer.build(variables)
        return lambda: optimizer.apply(gradients, variables)

    return make


def _on_dense(
    shapes: Shapes,
    stock: Callable[[], Any] | None,
    ours: Callable[[], Any],
    step_on: Callable[[Shapes], MakeStep] = dense_step,
) -> Contestants:
    # With one element in each tensor, what is left is the cost of calling the `tf.function`.
    tiny = [(1,) * len(shape) for shape in shapes]
    call = tf.function(step_on(tiny)(ours()), autograph=False)
    return {**_keras_and_ours(step_on(shapes), stock, ours), "Call": call}


def torch_step(shapes: Shapes, cls: type, clip: float | None = None, **options: Any) -> Step:
    parameters = [torch.nn.Parameter(torch.tensor(values)) for values in _random(shapes, 0)]
    for parameter, values in zip(parameters, _random(shapes, 1), strict=True):
        parameter.grad = torch.tensor(values)
    optimizer = cls(parameters, lr=1e-3, **options)

    def step() -> None:
        if clip is not None:
            torch.nn.utils.clip_grad_norm_(parameters, clip, foreach=True)
        optimizer.step()

    return step


def _floor(shapes: Shapes, *passes: tuple[str, str]) -> Step:
    return floor(sum(map(math.prod, shapes)), passes)


def sgd(shapes: Shapes) -> Contestants:
    return {
        **_on_dense(
            shapes,
            lambda: keras.optimizers.SGD(1e-3, momentum=0.9),
            lambda: fo.FusedSGD(1e-3, momentum=0.9, **_NATIVE),
        ),
        "PyTorch": torch_step(shapes, torch.optim.SGD, fused=True, momentum=0.9),
        "Floor": _floor(shapes, ("g", "wm")),
    }


def adamw(shapes: Shapes, clip: float | None = None) -> Contestants:
    return {
        **_on_dense(
            shapes,
            lambda: keras.optimizers.AdamW(global_clipnorm=clip),
            lambda: fo.FusedAdamW(global_clipnorm=clip, **_NATIVE),
        ),
        "PyTorch": torch_step(shapes, torch.optim.AdamW, clip, fused=True, weight_decay=0.004),
        "Floor": _floor(shapes, *([("g", "")] if clip else []), ("g", "wmv")),
    }


def lamb(shapes: Shapes) -> Contestants:
    return {
        **_on_dense(
            shapes,
            lambda: keras.optimizers.Lamb(weight_decay=0.01),
            lambda: fo.FusedLAMB(weight_decay=0.01, **_NATIVE),
        ),
        "Floor": _floor(shapes, ("gw", "mv"), ("mv", "w")),
    }


def lars(shapes: Shapes) -> Contestants:
    return {
        **_on_dense(shapes, None, lambda: fo.FusedLARS(weight_decay=1e-4, **_NATIVE)),
        "Floor": _floor(shapes, ("gw", ""), ("g", "wm")),
    }


def twin(name: str, updated: str | None, shapes: Shapes) -> Contestants:
    """At its defaults. `updated` has a letter for each array, if the rule is one pass."""
    stock, ours = getattr(keras.optimizers, name), getattr(fo, f"Fused{name}")
    floors = {"Floor": _floor(shapes, ("g", updated))} if updated else {}
    return _on_dense(shapes, stock, lambda: ours(**_NATIVE)) | floors


def adagrad(shapes: Shapes) -> Contestants:
    peer = torch_step(shapes, torch.optim.Adagrad, fused=True, initial_accumulator_value=0.1)
    return {**twin("Adagrad", "wv", shapes), "PyTorch": peer}


def _regularized_step(shapes: Shapes) -> MakeStep:
    """Asks for the regularizers' gradient, but not for their value."""

    def make(optimizer: keras.optimizers.Optimizer) -> Step:
        variables = [keras.Variable(values) for values in _random(shapes, 0)]
        gradients = [tf.constant(values * 2.0**15) for values in _random(shapes, 1)]
        kernels = [variable for variable in variables if variable.ndim > 1]
        for kernel in kernels:
            kernel.regularizer = keras.regularizers.L2(1e-4)
        optimizer.build(variables)

        def step() -> None:
            with tf.GradientTape() as tape:
                penalty = tf.add_n([kernel.regularizer(kernel) for kernel in kernels])
                targets = [optimizer.scale_loss(penalty), *map(tf.convert_to_tensor, variables)]
            optimizer.apply(tape.gradient(targets, variables, [tf.ones([]), *gradients]), variables)

        return step

    return make


def everything(shapes: Shapes) -> Contestants:
    options: dict[str, Any] = {"global_clipnorm": 1.0, "use_ema": True}
    return {
        **_on_dense(
            shapes,
            lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.AdamW(**options)),
            lambda: fo.LossScaleOptimizer(
                fo.FusedAdamW(decay_regularized=True, **options, **_NATIVE)
            ),
            _regularized_step,
        ),
        "Floor": _floor(shapes, ("gw", ""), ("g", "wmva")),
    }


def micro_step(shapes: Shapes) -> Contestants:
    never_ends = 10**6
    return {
        **_on_dense(
            shapes,
            lambda: keras.optimizers.AdamW(gradient_accumulation_steps=never_ends),
            lambda: fo.FusedAdamW(gradient_accumulation_steps=never_ends, **_NATIVE),
        ),
        "Floor": _floor(shapes, ("g", "a")),
    }


def _sparse_step(rows: int) -> MakeStep:
    def make(optimizer: keras.optimizers.Optimizer) -> Step:
        table = keras.Variable(_random([(rows, 32)], 0)[0])
        values = tf.constant(_random([(256, 32)], 1)[0])
        optimizer.build([table])

        def step() -> None:
            # Other rows each time, so that they are not in the cache.
            seed = tf.stack([tf.convert_to_tensor(optimizer.iterations), 0])
            indices = tf.random.stateless_uniform([256], seed, 0, rows, tf.int32)
            optimizer.apply([tf.IndexedSlices(values, indices, tf.constant([rows, 32]))], [table])

        return step

    return make


def sparse(rows: int, lazy: bool) -> Contestants:
    def ours() -> keras.optimizers.Optimizer:
        return fo.FusedAdam(lazy=lazy, **_NATIVE)

    contestants = _keras_and_ours(_sparse_step(rows), keras.optimizers.Adam, ours)
    if lazy:
        larger = _sparse_step(10 * rows)(ours())
        contestants["Fused, 10 times the rows"] = tf.function(larger, autograph=False)
    return contestants
