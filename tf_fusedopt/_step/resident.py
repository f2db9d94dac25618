"""Keeps a CPU's gradients in the same memory from step to step, under XLA.

A step that needs the global norm holds all gradients at once, and XLA puts them in one temporary
block. Unless oneDNN's allocator is on, a block of that size is mapped anew for each step, and every
page of it faults. A gradient that is assigned to a variable is computed in that variable's memory.
"""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_fusedopt._backends import interface
from tf_fusedopt._backends.interface import Gradient, Parameter, Source
from tf_fusedopt._compat import (
    tf_internals,
)
from tf_fusedopt._graph import optimizer_in_backward
from tf_fusedopt._graph.index import ops_in_current_graph

# Small gradients are left out: one more argument of the step costs as much as a few page faults.
_MIN_ELEMENTS = 1 << 16


class ResidentGradients:
    def __init__(self) -> None:
        self.variables: dict[str, tf.Variable] = {}

    def keep(self, parameters: Sequence[Parameter], gradients: Sequence[Gradient]) -> None:
        """Assigns each large dense CPU gradient to a variable, which is created on first use."""
        for gradient in gradients if optimizer_in_backward.is_large(parameters, gradients) else ():
            parameter, values = parameters[gradient.index], gradient.values
            if gradient.source != Source.DENSE or not interface.is_host(parameter.device):
                continue
            # Constants, arguments and other graphs' tensors are not computed by this step.
            is_computed = any(op.inputs for op in ops_in_current_graph([values]))
            if is_computed and (parameter.weight.shape.num_elements() or 0) >= _MIN_ELEMENTS:
                self._variable_for(gradient, parameter).assign(values, read_value=False)

    def _variable_for(self, gradient: Gradient, parameter: Parameter) -> tf.Variable:
        dtype = tf.convert_to_tensor(gradient.values).dtype
        if (name := f"gradient_{gradient.index}_{dtype.name}") not in self.variables:
            with tf.init_scope(), tf.device(parameter.device):
                zeros = tf.zeros(parameter.weight.shape, dtype)
                self.variables[name] = tf_internals.UnmirroredVariable(
                    zeros, trainable=False, name=name
                )
        return self.variables[name]
