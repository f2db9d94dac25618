"""Decides which variables a rule on matrices updates, and which of their axes are the fan-in.

docs/muon.md has the table. A model's layers decide. Without a model, names and shapes do.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

from tf_fusedopt._backends.matrix import Matrix
from tf_fusedopt._compat import keras_internals, saving_internals
from tf_fusedopt._graph import heads
from tf_fusedopt._state.variables import path_of

Axes = tuple[int, ...]

_logger = logging.getLogger("tf_fusedopt")
_MIN_SIDE = 4  # A thinner matrix is nearly a vector.
_KERNELS = ("kernel", "recurrent_kernel", "pointwise_kernel")
_TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
# Without a model, these names of a variable or of its layer tell what it is.
_OTHER_WEIGHT = re.compile("bias|gamma|beta|scale|alpha|embed|position|table|token|lora|depthwise")
_OTHER_LAYER = re.compile(r"depthwise|(^|_)(head|logits|classifier|predictions)(_\d+)?$")


def fan_in_axes(variables: Sequence[Any], model: keras.Model | None) -> list[Axes]:
    """Each variable's fan-in axes. A variable that is to take AdamW's step has none."""
    layer_of = _layers_by_weight(model)
    in_model = _heads_of(model) if model else set()
    outside = [variable for variable in variables if id(variable) not in layer_of]
    excluded = in_model | set(map(id, _last_kernel_of(outside)))
    result = []
    for variable in variables:
        layer, axes = layer_of.get(id(variable)), _view_of(variable, layer_of)
        is_kernel = _is_kernel_of(layer, variable) if layer else is_named_as_a_kernel(variable)
        is_taken = is_kernel and id(variable) not in excluded
        is_wide = is_taken and min(Matrix(tuple(variable.shape), axes).shape) >= _MIN_SIDE
        result.append(axes if is_wide else ())
    return result


def views(variables: Sequence[Any], model: keras.Model | None) -> list[Axes]:
    """Each variable's fan-in axes, if it were to be updated as a matrix."""
    layer_of = _layers_by_weight(model)
    return [_view_of(variable, layer_of) for variable in variables]


def is_named_as_a_kernel(variable: Any) -> bool:
    """Whether its name and shape are those of a hidden layer's kernel."""
    *scopes, name = path_of(variable).lower().split("/")
    is_other = _OTHER_WEIGHT.search(name) or (scopes and _OTHER_LAYER.search(scopes[-1]))
    return _rank_of(variable) > 1 and not is_other


def _rank_of(variable: Any) -> int:
    """0 for a variable with no fixed shape, which cannot be a matrix."""
    return len(variable.shape) if None not in tuple(variable.shape) else 0


def _layers_by_weight(model: keras.Model | None) -> dict[int, keras.Layer]:
    all_layers = keras_internals.all_layers(model) if model else ()
    # A layer lists a weight of another that it holds in an attribute, as a tied head does.
    pairs = [(w, layer) for layer in all_layers for w in saving_internals.own_weights(layer)]
    pairs.sort(key=lambda pair: pair[0].path.rpartition("/")[0].endswith(pair[1].name))
    return {id(weight): layer for weight, layer in pairs}


def _is_kernel_of(layer: keras.Layer, variable: Any) -> bool:
    if variable.name not in _KERNELS or isinstance(layer, _DEPTHWISE):
        return False
    if hasattr(layer, "kernel_size"):  # A convolution, or the cell of a convolutional LSTM.
        is_depthwise = getattr(layer, "groups", 1) > 1 and variable.shape[-2] == 1
        return _rank_of(variable) > 1 and not is_depthwise
    # The axes of an unknown layer's kernel are known only if there are two.
    return isinstance(layer, layers.EinsumDense) or _rank_of(variable) == 2


def _view_of(variable: Any, layer_of: dict[int, keras.Layer]) -> Axes:
    rank, layer = _rank_of(variable), layer_of.get(id(variable))
    scope = "" if layer else path_of(variable).lower().rpartition("/")[0].rpartition("/")[2]
    if isinstance(layer, layers.EinsumDense) and variable.name == "kernel":
        kernel, _, output = layer.equation.replace(" ", "").partition(",")[2].partition("->")
        return tuple(axis for axis, letter in enumerate(kernel) if letter not in output)
    if rank > 2 and (isinstance(layer, _TRANSPOSED) or "transpose" in scope):
        return (*range(rank - 2), rank - 1)  # Its kernel ends with the input channels.
    if rank == 3 and re.match("query|key|value", scope):
        return (0,)
    return tuple(range(rank - 1))


def _heads_of(model: keras.Model) -> set[int]:
    """The model's heads, and those of the models in it that its call does not use."""
    found: set[int] = set()
    used: set[int] = set()
    is_traced = False
    for part in keras_internals.all_layers(model):
        is_new = isinstance(part, keras.Model) and used.isdisjoint(map(id, part.weights))
        if is_new and (traced := heads.trace(part)):
            found, used = found | traced.heads, used | traced.used
            is_traced |= part is model
    unseen = [] if is_traced else [weight for weight in model.weights if id(weight) not in used]
    for kernel in _last_kernel_of(unseen):
        found.add(id(kernel))
        _logger.warning(
            "Model '%s' cannot be traced to find its output head, which takes AdamW's step. Its "
            "last kernel, '%s', is taken for the head. If that is wrong, set the rule of each with "
            "the optimizer's `add_group(variables, rule=...)`.",
            model.name,
            kernel.path,
        )
    return found


def _last_kernel_of(variables: Sequence[Any]) -> list[Any]:
    """The guess at the head where there is no graph to tell, as a list of at most one."""
    return [variable for variable in variables if variable.name == "kernel"][-1:]
