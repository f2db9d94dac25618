"""Works out how a traced step would run on a GPU, from TensorFlow's registry of kernels.

CPU:0 plays the host, and every other device a GPU.
"""

import functools
from dataclasses import dataclass, field

from tensorflow.python.framework import kernels, op_def_registry
from tensorflow.python.ops import control_flow_util_v2

from tests.helpers import kept_operations

# These learn the size of their result from the data, and so wait for the GPU inside.
_WAITING = {"Unique", "UniqueV2", "Where", "DynamicPartition", "SparseSegmentSum", "SegmentSum"}
# TensorFlow lowers these to plain ops, and only a branch's first input is read on the host.
_BRANCHES = {"If": "then_branch else_branch", "Case": "branches"}
_NESTING = {**_BRANCHES, "While": "cond body", "PartitionedCall": "f"}
# This machine's builds may have no GPU kernels for these. Their sources register them.
_OURS = ("FusedOpt", "Horovod")
_HOST_SCALARS = ("HorovodSize", "HorovodRank", "HorovodLocalSize", "HorovodProcessSetIncluded")


@dataclass
class Placement:
    without_kernel: list = field(default_factory=list)
    on_host: list = field(default_factory=list)  # Ops that are pinned there.
    copied: list = field(default_factory=list)  # Tensors that go from a GPU to the host.
    waiting: list = field(default_factory=list)


@functools.cache
def _gpu_kernels(op_type):
    found = kernels.get_registered_kernels_for_op(op_type).kernel
    return [each for kind in ("GPU", "DEFAULT") for each in found if each.device_type == kind]


def _kernel_of(op):
    attributes = op.node_def.attr

    def allows(constraint):
        value = attributes[constraint.name]
        types = value.list.type if value.HasField("list") else [value.type]
        return set(types) <= set(constraint.allowed_values.list.type)

    return next((each for each in _gpu_kernels(op.type) if all(map(allows, each.constraint))), None)


def _argument_names(op, arguments):
    attributes = op.node_def.attr
    for each in arguments:
        if each.number_attr:
            yield from [each.name] * attributes[each.number_attr].i
        elif each.type_list_attr:
            yield from [each.name] * len(attributes[each.type_list_attr].list.type)
        else:
            yield each.name


def _kind(op):
    return op.type.removeprefix("Stateless").removeprefix("Stateful")


def _in_host_memory(op, tensors, side):
    """For each input or output."""
    if op.device.endswith("CPU:0") or op.type in _HOST_SCALARS:
        return [True] * len(tensors)
    by_type = [each.dtype.name in ("int32", "resource", "string") for each in tensors]
    if _kind(op) in _NESTING or op.type == "Placeholder" or op.type.startswith(_OURS):
        if _kind(op) in _BRANCHES and side == "input_arg":
            by_type[0] = True
        return by_type
    if (kernel := _kernel_of(op)) is None:
        return [True] * len(tensors)
    names = _argument_names(op, getattr(op_def_registry.get(op.type), side))
    return [name in kernel.host_memory_arg for name in names]


def _needs_no_kernel(op):
    is_message = op.type == "Const" and op.outputs[0].dtype.name == "string"
    return is_message or op.type == "Placeholder" or op.type.startswith(_OURS)


def place(graph):
    """Of the branches of one op, the one that copies most counts."""
    placement, copied = Placement(), {}
    for op in kept_operations(graph):
        if op.device.endswith("CPU:0"):
            placement.on_host.append(op.type)
        elif _kind(op) in _NESTING:
            inner = [place(each) for each in _bodies_of(op)]
            for each in inner:
                placement.without_kernel += each.without_kernel
                placement.on_host += each.on_host
            placement.copied += max((each.copied for each in inner), key=len)
            placement.waiting += max((each.waiting for each in inner), key=len)
        elif op.type in _WAITING:
            placement.waiting.append(op.type)
        elif not (_needs_no_kernel(op) or _kernel_of(op)):
            placement.without_kernel.append((op.type, [each.dtype.name for each in op.inputs]))
        for tensor, wanted in zip(
            op.inputs, _in_host_memory(op, op.inputs, "input_arg"), strict=True
        ):
            source = tensor.op
            is_there = _in_host_memory(source, source.outputs, "output_arg")[tensor.value_index]
            if wanted and not is_there:
                copied[tensor.name] = f"{source.type} to {op.type}"
    placement.copied += copied.values()
    return placement


def _bodies_of(op):
    for name in _NESTING[_kind(op)].split():
        value = op.get_attr(name)
        for function in value if isinstance(value, list) else [value]:
            shapes = [each.shape for each in op.inputs][_kind(op) in _BRANCHES :]
            yield control_flow_util_v2.get_func_graph(op, shapes, function.name)
