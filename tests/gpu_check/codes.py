"""Gradients in a few bits, on any backend. float32 NumPy gives the kernels' very bits."""

from dataclasses import dataclass

import numpy as np

from tests.gpu_check import abi
from tests.gpu_check.cases import CHUNK
from tests.gpu_check.compare import MismatchError, narrowed, widened

BLOCK, GROUP, _REPLICAS, _DIVISOR = 128, 256, 3, np.float32(3)


def rounded(values, bits):
    """The blocks' codes, and their scales in bfloat16."""
    blocks = np.pad(np.float32(values), (0, -len(values) % GROUP)).reshape(-1, BLOCK)
    # Of the largest magnitudes, the negative one.
    order = np.lexsort((np.signbit(blocks), np.abs(blocks)), axis=1)
    lowest = -(2 ** (bits - 1))
    scales = narrowed(np.take_along_axis(blocks, order[:, -1:], 1) / lowest, abi.BFLOAT16)
    wide = np.float32(widened(scales))
    inverse = np.divide(1, wide, out=np.zeros_like(wide), where=wide != 0)
    return np.clip(np.rint(blocks * inverse), lowest, -lowest - 1).astype(np.int64), scales


def decoded(codes, scales):
    return (np.float32(codes) * np.float32(widened(scales))).ravel()


def _words(codes, scales, bits):
    fields = codes.reshape(len(codes), 32 // bits, BLOCK * bits // 32) % 2**bits
    of_codes = np.sum(fields << np.arange(0, 32, bits)[:, None], axis=1).astype(np.uint32)
    of_scales = scales.reshape(-1, 2).view(np.uint32)
    return np.hstack([of_scales, of_codes.reshape(len(of_scales), GROUP * bits // 32)]).ravel()


@dataclass(frozen=True)
class Case:
    name: str
    tensors: list  # (size, bits, the gradient's dtype or None)
    inactive: tuple = ()
    square_sum: float = 1.0


_MIXED = [
    (2 * CHUNK + 5, 4, np.float32),
    (1031, 2, np.float16),
    (256, 8, abi.BFLOAT16),
    (129, 4, None),
    (1, 4, np.float32),
]
CASES = [
    Case("mixed", _MIXED),
    Case("inactive", _MIXED, inactive=(1, 3)),
    Case("skipped", _MIXED, square_sum=np.nan),
    Case("long", [(2**18 + 9, 4, np.float32)]),
    Case("many", [(3 + i, 4, np.float32) for i in range(230)]),
]


def check(case, backend):
    random, states, expected = np.random.default_rng(0), [], []
    for index, (size, bits, dtype) in enumerate(case.tensors):
        # The second block is all 0.
        mask = np.arange(size) // BLOCK != 1
        residual, gradient = np.float32(random.normal(size=(2, size)) * mask + 0)
        states.append({"weight": residual.copy()})
        total = residual.copy()
        if dtype:
            states[-1]["gradient"] = narrowed(gradient, dtype)
            total += np.float32(widened(states[-1]["gradient"])) * (1 / _DIVISOR)
        codes, scales = rounded(total, bits)
        total -= decoded(codes, scales)[:size]
        if index in case.inactive or np.isnan(case.square_sum):
            total, codes, scales = residual, 0 * codes, 0 * scales
        others = [rounded(random.normal(size=size), bits) for _ in range(_REPLICAS - 1)]
        expected.append((total, [(codes, scales), *others]))

    def run(stage, **arrays):
        tensors = []
        for state, (_, bits, dtype) in zip(states, case.tensors, strict=True):
            is_dense = dtype and stage == abi.QUANTIZE
            own = state if is_dense else {"weight": state["weight"]}
            tensors.append(abi.Tensor(abi.DENSE if is_dense else abi.ZERO, 0, own, bits=bits))
        inputs = {
            "micro_step": np.array(0, np.int64),
            "learning_rate": np.array(1, np.float32),
            "divisor": np.array(_DIVISOR),
            "settings": backend.library.settings("sgd"),
            "active": np.array([i not in case.inactive for i in range(len(states))]),
            "given_square_sum": np.array(case.square_sum),
        }
        backend.run(abi.Call(stage, "sgd", inputs, tensors, skip_nonfinite=True, **arrays))

    by_tensor = [
        [_words(*each, bits) for each in sent]
        for (_, sent), (_, bits, _) in zip(expected, case.tensors, strict=True)
    ]
    words = np.concatenate(by_tensor, axis=1).view(np.float32)
    sums = np.concatenate([sum(decoded(*each) for each in sent) for _, sent in expected])
    own, values = np.ones_like(words[:1]), np.ones_like(sums)
    run(abi.QUANTIZE, packed=own)
    run(abi.DEQUANTIZE, packed=words, values=values)
    left = np.concatenate([state["weight"] for state in states])
    for what, actual, wanted in (
        ("the codes", own, words[0]),
        ("the residuals", left, np.concatenate([total for total, _ in expected])),
        ("the sums", values, sums * _DIVISOR),
    ):
        if actual.tobytes() != wanted.tobytes():
            raise MismatchError(f"{case.name}: {what} differ from NumPy's")
