"""What the oracle's cases cannot show of the sums of gradients: their rounding and their order."""

import numpy as np

from tests.gpu_check import abi
from tests.gpu_check.cases import CHUNK
from tests.gpu_check.compare import MismatchError, narrowed, widened

_UNITS = {np.float32: 2.0**-23, np.float16: 2.0**-10, abi.BFLOAT16: 2.0**-7}


def _accumulate(backend, tensors, divisor):
    inputs = {
        "micro_step": np.array(5, np.int64),
        "learning_rate": np.array(0, np.float32),
        "divisor": np.array(divisor, np.float32),
        "settings": backend.library.settings(abi.NO_RULE),
    }
    backend.run(abi.Call(abi.ACCUMULATE, abi.NO_RULE, inputs, tensors, window=2))


def rounding(backend):
    """An accumulator takes a neighbour of the weighted sum. Returns all of them, as bytes."""
    random, tensors, expected = np.random.default_rng(0), [], []
    for key, (dtype, flags) in enumerate(
        [*((each, 0) for each in _UNITS), (np.float32, abi.REPLACES)]
    ):
        for size, shifted in ((CHUNK + 7, ()), (35, ("accumulator",))):
            old, new = random.uniform(1, 2, (2, size))
            arrays = {"weight": np.zeros(size, np.float32), "accumulator": narrowed(old, dtype)}
            arrays["gradient"] = narrowed(new, abi.BFLOAT16)
            tensors.append(abi.Tensor(abi.DENSE, flags, arrays, shifted, key=key))
            expected.append(
                widened(arrays["accumulator"]) * (not flags) + widened(arrays["gradient"]) / 8
            )
    _accumulate(backend, tensors, 8)
    for tensor, exact in zip(tensors, expected, strict=True):
        actual = tensor.arrays["accumulator"]
        errors = (widened(actual) - exact) / exact / _UNITS[actual.dtype.type]
        if not (np.all(np.abs(errors) <= 1) and abs(errors.mean()) < 2 / np.sqrt(errors.size)):
            raise MismatchError(f"an accumulator of {actual.dtype} is rounded too far, or one way")
    return b"".join(each.arrays["accumulator"].tobytes() for each in tensors)


def runs(backend):
    """A GPU sums a row's entries in runs. One after another, each 1 would be lost beside 2^24."""
    gradient, rows = np.ones((2048, 5), np.float32), np.ones(2048, np.int64)
    gradient[0] = 2**24
    arrays = {name: np.zeros((2, 5), np.float32) for name in ("weight", "accumulator")}
    tensor = abi.Tensor(abi.SPARSE, 0, arrays | {"gradient": gradient, "rows": rows})
    _accumulate(backend, [tensor], 1)
    if not np.array_equal(arrays["accumulator"], [[0] * 5, [2**24 + 2048 - 32] * 5]):
        raise MismatchError(f"2,048 entries of one row give {arrays['accumulator'][1]}")
