"""custom_ops/abi.h in ctypes, and one call of it in NumPy."""

import ctypes
from ctypes import POINTER, c_char, c_char_p, c_int, c_int32, c_int64, c_uint8, c_void_p
from dataclasses import dataclass, field

import numpy as np

ACCUMULATE, MEASURE, UPDATE, SELECT, SCATTER, MEASURE_SHARDS, PROBE_SHARDS, APPLY_SHARDS = range(8)
QUANTIZE, DEQUANTIZE = 8, 9
NO_RULE = ""
CLIPS = (None, "clipvalue", "clipnorm", "global_clipnorm")
ABSENT, ZERO, DENSE, SPARSE, ACCUMULATED = range(5)
PENALIZED, DECAYED, REGULARIZED, LAZY, REPLACES = 1, 2, 4, 8, 32
FLOATS, HALVES, SIGNED_BYTES, UNSIGNED_BYTES = range(4)
WHOLE_MASTER, REMAINDER, NO_MASTER = range(3)
BLOCK = 16
CLIP_LIMIT = 1  # Its place in the settings.
NO_ROW = np.iinfo(np.int64).max

# NumPy has no bfloat16, so its bits are kept as integers.
BFLOAT16 = np.uint16
_TYPES = {np.dtype(np.float32): 0, np.dtype(np.float16): 1, np.dtype(BFLOAT16): 2}

SLOTS = ("slot_0", "slot_1", "slot_2")
# Both in the order of the XLA handler's arguments.
STATE = ("weight", "master", *SLOTS, "average", "accumulator", "marks")
INPUTS = (
    *("micro_step", "learning_rate", "divisor", "settings"),
    *("penalties", "exclusions", "active", "given_square_sum", "scales"),
)


def stored_size(elements, slot_format):
    """A slot of bytes is padded to whole blocks, and has a scale for each."""
    return -(-elements // BLOCK) * (BLOCK + 1) if slot_format >= SIGNED_BYTES else elements


class FoTensor(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in (*STATE, "gradient", "rows", "run_sums")),
        *((name, c_int64) for name in ("size", "row_size", "matrix_rows", "columns", "entries")),
        *((name, c_uint8) for name in ("weight_type", "gradient_type", "source", "flags")),
        ("slot_formats", c_uint8 * len(SLOTS)),
        ("master_format", c_uint8),
        ("accumulator_type", c_uint8),
        ("bits", c_uint8),
        ("key", ctypes.c_uint32),
    )


class FoStep(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("stage", "rule", "clip", "skip_nonfinite")),
        *((name, c_int64) for name in ("accumulation_steps", "ema_overwrite_frequency")),
        *((name, c_void_p) for name in (*INPUTS, "square_sum", "packed")),
        *((name, c_int64) for name in ("replicas", "packed_words")),
        *((name, c_void_p) for name in ("values", "given_sums", "sums")),
        ("tensors", POINTER(FoTensor)),
        ("tensor_count", c_int64),
    )


class FoRule(ctypes.Structure):
    _fields_ = tuple((name, c_int32) for name in ("id", "slots", "hyperparameters"))


class FoError(ctypes.Structure):
    _fields_ = (("tensor", c_int64), ("message", c_char * 248))


class KernelError(RuntimeError):
    pass


@dataclass
class Tensor:
    """`arrays` maps FoTensor's pointers to arrays. `shifted` names those to be misaligned."""

    source: int
    flags: int
    arrays: dict
    shifted: tuple = ()
    keep: int = 0
    slot_formats: tuple = ()
    master_format: int = WHOLE_MASTER
    key: int = 0
    bits: int = 0
    tiles: tuple = (0, 0)  # With `bits`: the span that takes part. The weight has two axes.


@dataclass
class Call:
    """`inputs` maps FoStep's pointers to arrays. A backend updates the tensors' arrays in place."""

    stage: int
    rule: str
    inputs: dict
    tensors: list = field(default_factory=list)
    clip: int = 0
    skip_nonfinite: bool = False
    window: int = 1
    ema_overwrite_frequency: int = 0
    packed: np.ndarray | None = None  # float32 [replicas, words]
    values: np.ndarray | None = None  # What DEQUANTIZE returns.
    sums: np.ndarray | None = None  # float64 [tensors, 2], for the stages that return it.

    @property
    def result(self):
        """The array that it writes in the place of a square sum, if any."""
        if self.stage in (SELECT, QUANTIZE):
            return self.packed
        return self.values if self.stage == DEQUANTIZE else self.sums


class Library:
    def __init__(self, path):
        self.symbols = ctypes.CDLL(str(path))
        step, error = POINTER(FoStep), POINTER(FoError)
        for name, result, arguments in (
            ("fo_find_rule", c_int, (c_char_p, POINTER(FoRule))),
            ("fo_settings_of", c_char_p, (c_char_p,)),
            ("fo_variables_of", c_char_p, (c_int64, c_char_p, c_int64)),
            ("fo_cpu_run", c_int, (step, c_void_p, error)),
            ("fo_cuda_build", c_char_p, ()),
            ("fo_cuda_scratch_bytes", c_int64, (step,)),
            ("fo_cuda_run", c_int, (step, c_void_p, c_void_p, error)),
            ("fo_cuda_copy", c_int, (c_void_p, c_void_p, c_int64, c_void_p, error)),
        ):
            if function := getattr(self.symbols, name, None):
                function.restype, function.argtypes = result, arguments

    def rule(self, name):
        rule = FoRule()
        if self.symbols.fo_find_rule(name.encode(), rule):
            raise KernelError(f"there is no rule {name}")
        return rule

    def setting_names(self, rule):
        return self.symbols.fo_settings_of(rule.encode()).decode().split()

    def settings(self, rule, **values):
        """FoStep::settings. What is not given is 0."""
        return np.array([values.get(name, 0) for name in self.setting_names(rule)], np.float64)

    def step(self, call, address_of):
        """An FoStep, less its square_sum. address_of(array, shifted) puts an array on a device."""
        tensors = (FoTensor * len(call.tensors))()
        for native, tensor in zip(tensors, call.tensors, strict=True):
            for name, array in tensor.arrays.items():
                setattr(native, name, address_of(array, name in tensor.shifted))
            weight = tensor.arrays["weight"]
            native.size, native.row_size = weight.size, int(np.prod(weight.shape[1:]))
            if weight.ndim >= 2:
                native.matrix_rows, native.columns = weight.shape[-2:]
            native.entries = tensor.keep or len(tensor.arrays.get("rows", ()))
            native.weight_type = _TYPES[weight.dtype]
            if "gradient" in tensor.arrays:
                native.gradient_type = _TYPES[tensor.arrays["gradient"].dtype]
            if "accumulator" in tensor.arrays:
                native.accumulator_type = _TYPES[tensor.arrays["accumulator"].dtype]
            native.source, native.flags = tensor.source, tensor.flags
            native.slot_formats[: len(tensor.slot_formats)] = tensor.slot_formats
            native.master_format, native.key = tensor.master_format, tensor.key
            if tensor.bits:
                begin, end = tensor.tiles
                # `first_tile` shares its place with `row_size`.
                native.bits, native.row_size, native.entries = tensor.bits, begin, end - begin
        packed = {}
        if call.packed is not None:
            packed = dict(zip(("replicas", "packed_words"), call.packed.shape, strict=True))
            packed["packed"] = address_of(call.packed, False)
        return FoStep(
            **packed,
            sums=None if call.sums is None else address_of(call.sums, False),
            values=None if call.values is None else address_of(call.values, False),
            stage=call.stage,
            rule=self.rule(call.rule).id,
            clip=call.clip,
            skip_nonfinite=call.skip_nonfinite,
            accumulation_steps=call.window,
            ema_overwrite_frequency=call.ema_overwrite_frequency,
            tensors=tensors,
            tensor_count=len(tensors),
            **{name: address_of(array, False) for name, array in call.inputs.items()},
        )

    def scratch_bytes(self, step):
        return self.symbols.fo_cuda_scratch_bytes(step)

    def run_on_cpu(self, step):
        _checked(self.symbols.fo_cpu_run, step, None)

    def run_on_gpu(self, step, scratch, stream):
        _checked(self.symbols.fo_cuda_run, step, scratch, stream)

    def copy_on_gpu(self, to, source, size, stream):
        _checked(self.symbols.fo_cuda_copy, to, source, size, stream)


def _checked(function, *arguments):
    error = FoError()
    if function(*arguments, error):
        raise KernelError(error.message.decode())
