"""Runs a call through custom_ops/xla/handlers.cc, with JAX in TensorFlow's place."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.gpu_check import abi

_TARGET = "tf_fusedopt_step"
# From custom_ops/binding/call.h.
_FLAG_SHIFT, _SLOT_FORMAT_SHIFT, _MASTER_FORMAT_SHIFT, _KEY_SHIFT = 3, 11, 17, 32
_LAYOUT_BITS = {"master": 1 << 7, "average": 1 << 8, "marks": 1 << 9}
_HAS_MOMENTUM = 1 << 19
_UNALLOCATED = 16
_WITH_SLOTS = (abi.UPDATE, abi.SELECT, abi.PROBE_SHARDS, abi.APPLY_SHARDS)
_WRITTEN = {
    abi.ACCUMULATE: ("accumulator", "marks"),
    abi.MEASURE: (),
    abi.UPDATE: abi.STATE,
    abi.SELECT: ("weight", "slot_0"),
    abi.SCATTER: ("weight", "master"),
    abi.MEASURE_SHARDS: (),
    abi.PROBE_SHARDS: abi.SLOTS,
    abi.APPLY_SHARDS: ("weight", "master", *abi.SLOTS),
    abi.QUANTIZE: ("weight",),
    abi.DEQUANTIZE: (),
}


class XlaBackend:
    def __init__(self, library, device):
        jax.config.update("jax_enable_x64", True)
        self.library, self.on_gpu = library, device == "cuda"
        self.ignores_stray_rows = self.on_gpu
        self.device = jax.devices(device)[0]
        handler = getattr(library.symbols, "FusedOptXlaCuda" if self.on_gpu else "FusedOptXlaCpu")
        platform = "CUDA" if self.on_gpu else "cpu"
        jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler), platform=platform)

    def run(self, call):
        arrays = [call.inputs.get(name, np.zeros(0, np.float32)) for name in abi.INPUTS]
        for tensor in call.tensors:
            arrays += [
                tensor.arrays[name] for name in ("gradient", "rows") if name in tensor.arrays
            ]
        if call.stage in (abi.SCATTER, abi.DEQUANTIZE):
            arrays.append(call.packed)
        if "given_sums" in call.inputs:
            arrays.append(call.inputs["given_sums"])
        written = []
        for tensor in call.tensors:
            for name, is_written in _variables_of(call.stage, tensor):
                if is_written:
                    written.append(len(arrays))
                arrays.append(tensor.arrays[name])

        # As in the lowering, the scratch is sized before there are any buffers.
        unallocated = self.library.step(call, lambda *_: _UNALLOCATED)
        scratch = self.library.scratch_bytes(unallocated) if self.on_gpu else 0
        operands = [
            each.view(jnp.bfloat16) if each.dtype == abi.BFLOAT16 else each for each in arrays
        ]
        first = np.zeros(()) if call.result is None else call.result
        first = first[0] if first is call.packed else first
        results = [(first.shape, first.dtype), ((scratch,), np.uint8)]
        results += [(operands[i].shape, operands[i].dtype) for i in written]
        step = jax.ffi.ffi_call(
            _TARGET,
            [jax.ShapeDtypeStruct(*each) for each in results],
            input_output_aliases={operand: 2 + i for i, operand in enumerate(written)},
        )
        spans = [edge for each in call.tensors for edge in (0, each.arrays["weight"].size)]
        keep = [each.keep for each in call.tensors if call.packed is not None]
        if call.stage >= abi.QUANTIZE:
            spans = [edge for each in call.tensors for edge in each.tiles]
            keep = [n for each in call.tensors for n in (each.bits, *each.arrays["weight"].shape)]
        result, _, *updated = step(
            *jax.device_put(operands, self.device),
            stage=np.int64(call.stage),
            rule=call.rule,
            clip=np.int64(call.clip),
            skip_nonfinite=call.skip_nonfinite,
            window=np.int64(call.window),
            ema_overwrite_frequency=np.int64(call.ema_overwrite_frequency),
            layout=np.array([_layout_of(call.stage, tensor) for tensor in call.tensors], np.int64),
            keep=np.array(keep, np.int64),
            spans=np.array(spans if call.stage >= abi.SELECT else [], np.int64),
            offsets=np.array([], np.int64),
            waits=np.int64(0),
        )
        for i, array in zip(written, jax.device_get(updated), strict=True):
            arrays[i][...] = array.view(arrays[i].dtype)
        first[...] = jax.device_get(result)
        return None if first.ndim else float(first)


def _layout_of(stage, tensor):
    bits = sum(bit for name, bit in _LAYOUT_BITS.items() if name in tensor.arrays)
    bits |= sum(each << _SLOT_FORMAT_SHIFT + 2 * i for i, each in enumerate(tensor.slot_formats))
    bits |= tensor.master_format << _MASTER_FORMAT_SHIFT | tensor.key << _KEY_SHIFT
    if stage == abi.SELECT and "slot_0" in tensor.arrays:
        bits |= _HAS_MOMENTUM
    return tensor.source | tensor.flags << _FLAG_SHIFT | bits


def _variables_of(stage, tensor):
    """The name of each state array that the handler takes, and whether it writes it."""
    for name in abi.STATE:
        if name not in tensor.arrays:
            continue
        has_slots = stage in _WITH_SLOTS and tensor.source != abi.ABSENT
        if has_slots or name not in abi.SLOTS:
            yield name, name in _WRITTEN[stage]
