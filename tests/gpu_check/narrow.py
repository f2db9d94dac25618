"""Narrow state on any backend, beside the same backend's float32 step from the same values."""

from dataclasses import dataclass

import numpy as np

from tests.gpu_check import abi
from tests.gpu_check.cases import CHUNK, EVERY_ARRAY
from tests.gpu_check.compare import MismatchError, bits_of, narrowed, widened
from tests.gpu_check.compression import to_scatter, to_select

_BYTES = abi.SIGNED_BYTES, abi.UNSIGNED_BYTES, abi.UNSIGNED_BYTES
# Around a pack, a block, a warp, a tile of the CPU and a chunk.
_SHAPES = [(1,), (13,), (17,), (11, 12), (2051,), (CHUNK + 21,)]
_WEIGHTS = [
    (np.float32, abi.WHOLE_MASTER),
    (abi.BFLOAT16, abi.REMAINDER),
    (abi.BFLOAT16, abi.NO_MASTER),
    (np.float16, abi.NO_MASTER),
]


@dataclass(frozen=True)
class Case:
    name: str
    rule: str
    formats: tuple
    shapes: list
    source: int = abi.DENSE
    lazy: bool = False
    gradient_dtype: type = np.float32
    ema: bool = False
    slack: float = 0  # Of the largest step, for a rule that reads its slots back once rounded.


def _with_fixed_formats():
    """The rules and formats that have kernels of their own on a GPU, in whole warps."""
    sources = {
        "ema": {"gradient_dtype": np.float16, "ema": True},
        "accumulated": {"gradient_dtype": abi.BFLOAT16, "source": abi.ACCUMULATED},
        "table": {"source": abi.SPARSE},
    }
    states = ("bytes", _BYTES, 0.2), ("halves", (abi.HALVES,) * 2, 0.02), ("floats", (0, 0), 1e-6)
    for rule, slots in (("adam", 2), ("momentum", 1), ("lion", 1), ("lamb", 2)):
        for format, formats, rounding in states:
            for source, options in sources.items():
                shapes, slack = [(3, 128), (9, 128)], rounding if rule == "lamb" else 0
                name = f"{rule}/{format}/{source}"
                yield Case(name, rule, formats[:slots], shapes, slack=slack, **options)


FIXED_FORMATS = list(_with_fixed_formats())
CASES = [
    Case("bytes", "amsgrad", _BYTES, _SHAPES),
    Case("halves", "amsgrad", (abi.HALVES,) * 3, _SHAPES),
    Case("rows", "amsgrad", (abi.HALVES,) * 3, [(9, 5), (3, 2100)], abi.SPARSE, lazy=True),
    Case("probed", "lamb", _BYTES[:2], _SHAPES[2:], slack=0.2),
    Case("compressed", "dgc", (abi.SIGNED_BYTES, abi.FLOATS), _SHAPES[2:5]),
    Case("factors", "factored_adafactor", (abi.HALVES, 0, 0), [(2, 3), (3, 35, 9)], slack=0.01),
    Case("whole", "amsgrad", _BYTES, [(384,), (CHUNK + 128,)]),
    *FIXED_FORMATS,
]


def decoded(array, format, shape):
    """Returns the values, and at each the distance to the next that the format has."""
    if format < abi.SIGNED_BYTES:
        return widened(array), np.abs(widened(array)) * 2.0**-7 * (format == abi.HALVES)
    codes, scales = np.split(array.astype(np.int64), [len(array) // (abi.BLOCK + 1) * abi.BLOCK])
    sign = np.where(codes >= 128, -1, 1) if format == abi.SIGNED_BYTES else 1
    exponent, mantissa = np.divmod(codes % 128 if format == abi.SIGNED_BYTES else codes, 8)
    unit = 2.0 ** (np.repeat(scales, abi.BLOCK) - 127 + np.maximum(exponent - 1, 0) - 3)
    values = sign * (mantissa + 8 * (exponent > 0)) * unit
    return (each[: int(np.prod(shape))].reshape(shape) for each in (values, unit))


def check(case, backend, shifts_all=False):
    """Raises MismatchError, or returns all that the backend computed, as bytes."""
    random = np.random.default_rng(0)
    pairs = [(shape, *weight) for shape in case.shapes for weight in _WEIGHTS]
    tensors = [_new_tensor(case, random, key, *each) for key, each in enumerate(pairs)]
    for tensor in tensors if shifts_all else ():
        tensor.shifted = EVERY_ARRAY
    for micro_step in range(2):
        for tensor in tensors:
            gradient = tensor.arrays[_gradient_name(case)]
            gradient[...] = narrowed(_gradient(random, gradient.shape), case.gradient_dtype)
        wide = [_widened(tensor) for tensor in tensors]
        before = [each.arrays["weight"].copy() for each in wide]
        for each in (tensors, wide):
            _step(case, backend, each, micro_step)
        for tensor, exact, start in zip(tensors, wide, before, strict=True):
            _compare(case, tensor, exact.arrays, start)
    return bits_of(array for each in tensors for array in each.arrays.values())


def check_same_bits(case, backends):
    """A norm is summed in another order on each kind of device."""
    if len({check(case, backend) for backend in backends}) > 1 and not case.slack:
        raise MismatchError(f"{case.name}: the backends round to different neighbours")


def check_any_address(case, backend):
    """At an odd address a GPU takes the general form of its kernels."""
    if check(case, backend) != check(case, backend, shifts_all=True):
        raise MismatchError(f"{case.name}: the arrays' addresses change the result")


def _gradient_name(case):
    return "accumulator" if case.source == abi.ACCUMULATED else "gradient"


def _gradient(random, shape):
    return random.normal(size=shape) * 10.0 ** random.integers(-3, 1, shape)


def _new_tensor(case, random, key, shape, dtype, master_format):
    arrays = {"weight": narrowed(random.normal(size=shape), dtype)}
    if master_format == abi.REMAINDER:
        arrays["master"] = random.integers(-999, 999, shape).astype(np.int16)
    factors = [shape, shape[:-1], shape[:-2] + shape[-1:]] if "factored" in case.rule else None
    for i, format in enumerate(case.formats):
        stored = abi.stored_size(int(np.prod(shape)), format)
        own = stored if format >= abi.SIGNED_BYTES else factors[i] if factors else shape
        arrays[abi.SLOTS[i]] = np.zeros(own, (np.float32, abi.BFLOAT16, np.uint8, np.uint8)[format])
    is_sparse = case.source == abi.SPARSE
    gradient_shape = (3, *shape[1:]) if is_sparse else shape
    arrays[_gradient_name(case)] = np.zeros(gradient_shape, case.gradient_dtype)
    if is_sparse:
        arrays["rows"] = np.array([0, 2, 2])
    if case.ema:
        arrays["average"] = np.zeros(shape, np.float32)
    flags = abi.LAZY if case.lazy else 0
    shifted = EVERY_ARRAY if key % 3 == 2 and not factors else ()
    return abi.Tensor(case.source, flags, arrays, shifted, 0, case.formats, master_format, key)


def _weight_of(tensor):
    weight = np.float32(widened(tensor.arrays["weight"]))
    if tensor.master_format != abi.REMAINDER:
        return weight
    return (weight.view(np.int32) + tensor.arrays["master"]).view(np.float32)


def _widened(tensor):
    kept = {"gradient", "rows", "accumulator", "average"}
    arrays = {name: array.copy() for name, array in tensor.arrays.items() if name in kept}
    arrays["weight"] = _weight_of(tensor)
    for name, format in zip(abi.SLOTS, tensor.slot_formats, strict=False):
        values, _ = decoded(tensor.arrays[name], format, arrays["weight"].shape)
        arrays[name] = np.float32(values)
    return abi.Tensor(tensor.source, tensor.flags, arrays)


def _step(case, backend, tensors, micro_step):
    values = {"beta_1": 0.5, "beta_2": 0.6, "epsilon": 1e-3, "beta_2_decay": -0.8}
    values |= {"momentum": 0.5, "clip_threshold": 1, "ema_momentum": 0.5}
    inputs = {
        "micro_step": np.array(micro_step, np.int64),
        "learning_rate": np.array(0.1, np.float32),
        "divisor": np.array(1, np.float32),
        "settings": backend.library.settings(case.rule, **values),
    }
    backend.run(abi.Call(abi.UPDATE, case.rule, inputs, tensors))
    if case.rule == "dgc":
        inputs["settings"] = backend.library.settings(abi.NO_RULE)
        words = sum(9 + (tensor.arrays["weight"].size - 1) // 2**16 for tensor in tensors)
        packed = np.zeros((1, words), np.float32)
        for stage, operand in ((abi.SELECT, to_select), (abi.SCATTER, to_scatter)):
            operands = [operand(tensor, keep=9) for tensor in tensors]
            backend.run(abi.Call(stage, abi.NO_RULE, inputs, operands, packed=packed))


def _compare(case, tensor, exact, start):
    def require(name, actual, bound):
        if not np.all(np.abs(actual - exact[name]) <= bound):
            raise MismatchError(f"{case.name}: {name} of tensor {tensor.key} is rounded too far")

    for name, format in zip(abi.SLOTS, case.formats, strict=False):
        require(name, *decoded(tensor.arrays[name], format, start.shape))
    weight, dtype = _weight_of(tensor), tensor.arrays["weight"].dtype
    unit = {abi.WHOLE_MASTER: 0, abi.REMAINDER: np.spacing(np.abs(weight))}.get(
        tensor.master_format, np.abs(weight) * (2.0**-10 if dtype == np.float16 else 2.0**-7) + 2e-7
    )
    slack = case.slack * np.max(np.abs(exact["weight"] - start))
    require("weight", weight, unit + slack)
    for name in {"average", "accumulator"} & set(exact):
        require(name, tensor.arrays[name], slack if name == "average" else 0)
