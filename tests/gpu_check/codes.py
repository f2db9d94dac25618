"""Gradients in a few bits, on any backend. float32 NumPy gives the kernels' very bits."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tests.gpu_check import abi
from tests.gpu_check.compare import MismatchError, narrowed, widened

_TILE, _REPLICAS, _DIVISOR, _EIGHTH = (64, 256), 3, np.float32(3), 2**20


def tiles_of(shape):
    """Each tile's slices in a matrix, and the tiles' common shape."""
    counts = [-(-size // most) for size, most in zip(shape, _TILE, strict=True)]
    sides = [-(-size // count) for size, count in zip(shape, counts, strict=True)]
    slices = [
        [slice(side * each, side * (each + 1)) for each in range(count)]
        for side, count in zip(sides, counts, strict=True)
    ]
    return list(itertools.product(*slices)), sides


class Rounded(NamedTuple):
    words: np.ndarray
    values: np.ndarray  # What those stand for.


def rounded(part, sides, bits):
    """One tile."""
    tile = np.zeros(sides, np.float32)
    tile[: len(part), : part.shape[1]] = part
    largest = np.maximum(np.abs(tile).max(1, keepdims=True), np.float32(2**-50))
    top = -(-_bits(largest).max() // _EIGHTH) * _EIGHTH
    squares = np.square(tile * (1 / largest))
    sums = sum(sum(squares[first : first + 8]) for first in range(0, len(tile), 8))
    column_bytes = np.clip((_bits(64) - _bits(sums)) // (2 * _EIGHTH), 0, 255)
    of_columns = _floats(_bits(8) - column_bytes * _EIGHTH)
    even = tile * (1 / of_columns)
    row_bytes = np.clip((top - _bits(np.abs(even).max(1))) // _EIGHTH, 0, 255)
    half = 2 ** (bits - 1)
    of_rows = _floats(top - row_bytes * _EIGHTH)[:, None] / half
    codes = np.clip(np.rint(even * (1 / of_rows)), -half, half - 1).astype(np.int64)

    all_bytes = _filled(np.concatenate([column_bytes, row_bytes]), 4).astype(np.uint8)
    fields = _filled(codes.ravel() % 2**bits, 32 // bits).reshape(32 // bits, -1)
    of_codes = np.sum(fields << np.arange(0, 32, bits)[:, None], axis=0)
    words = np.concatenate([[top], all_bytes.view(np.uint32), of_codes]).astype(np.uint32)
    values = np.float32(codes) * of_rows * of_columns
    return Rounded(words, values[: len(part), : part.shape[1]])


def _bits(values):
    return np.float32(values).view(np.int32).astype(np.int64)


def _floats(bits):
    return bits.astype(np.int32).view(np.float32)


def _filled(vector, multiple):
    return np.pad(vector, (0, -len(vector) % multiple))


@dataclass(frozen=True)
class Case:
    name: str
    tensors: list  # (shape, bits, the gradient's dtype or None, the tiles that take part)
    inactive: tuple = ()
    square_sum: float = 1.0


_ALL = slice(None)
_MIXED = [
    ((65, 259), 4, np.float32, _ALL),
    ((47, 23), 2, np.float16, _ALL),
    ((64, 256), 8, abi.BFLOAT16, _ALL),
    ((129, 1), 4, None, _ALL),
    ((1, 1), 4, np.float32, _ALL),
    ((3, 1031), 2, np.float32, slice(1, 3)),
]
CASES = [
    Case("mixed", _MIXED),
    Case("inactive", _MIXED, inactive=(1, 3)),
    Case("skipped", _MIXED, square_sum=np.nan),
    Case("long", [((515, 509), 4, np.float32, slice(1, None))]),
    Case("many", [((1 + i % 7, 3 + i), 4, np.float32, _ALL) for i in range(230)]),
]


def _sample(random, shape):
    """Rows and columns of very different scales, and some of 0."""
    rows, columns = (random.choice([0, 1e-12, 1e-3, 1, 1, 1, 1, 50], size) for size in shape)
    return np.float32(random.normal(size=shape) * rows[:, None] * columns + 0)


def check(case, backend):
    random, tensors, left, sums = np.random.default_rng(0), [], [], []
    words = [[] for _ in range(_REPLICAS)]
    factors = np.float32(random.uniform(0.5, 1, len(case.tensors)))
    for index, (shape, bits, dtype, span) in enumerate(case.tensors):
        arrays = {"weight": _sample(random, shape)}
        total = arrays["weight"].copy()
        left.append(total.copy())
        if dtype:
            arrays["gradient"] = narrowed(_sample(random, shape), dtype)
            total += np.float32(widened(arrays["gradient"])) * (factors[index] / _DIVISOR)
        tiles, sides = tiles_of(shape)
        source, edges = abi.DENSE if dtype else abi.ZERO, span.indices(len(tiles))[:2]
        tensors.append(abi.Tensor(source, 0, arrays, bits=bits, tiles=edges))
        others = [_sample(random, shape) for _ in range(_REPLICAS - 1)]
        decoded = np.zeros(shape, np.float32)
        for tile in tiles[span]:
            sent = [rounded(each[tile], sides, bits) for each in (total, *others)]
            if index in case.inactive or np.isnan(case.square_sum):
                sent[0] = Rounded(0 * sent[0].words, 0)
            else:
                left[-1][tile] = total[tile] - sent[0].values
            for own, each in zip(words, sent, strict=True):
                own.append(each.words)
                decoded[tile] += each.values
        sums.append(_filled(decoded.ravel() * (_DIVISOR / factors[index]), abi.BLOCK))

    def run(stage, tensors, **arrays):
        inputs = {
            "micro_step": np.array(0, np.int64),
            "learning_rate": np.array(1, np.float32),
            "divisor": np.array(_DIVISOR),
            "settings": backend.library.settings(abi.NO_RULE),
            "active": np.array([i not in case.inactive for i in range(len(tensors))]),
            "given_square_sum": np.array(case.square_sum),
            "scales": np.array([[each, 0] for each in factors], np.float64),
        }
        backend.run(abi.Call(stage, abi.NO_RULE, inputs, tensors, skip_nonfinite=True, **arrays))

    words, sums = np.array(list(map(np.concatenate, words))).view(np.float32), np.concatenate(sums)
    own, values = np.ones_like(words[:1]), np.ones_like(sums)
    run(abi.QUANTIZE, tensors, packed=own)
    bare = [
        abi.Tensor(abi.ZERO, 0, {"weight": t.arrays["weight"]}, bits=t.bits, tiles=t.tiles)
        for t in tensors
    ]
    run(abi.DEQUANTIZE, bare, packed=words, values=values)
    residuals = [each.arrays["weight"] for each in tensors]
    for what, actual, wanted in (
        ("the codes", own, words[0]),
        ("the residuals", np.concatenate(residuals, None), np.concatenate(left, None)),
        ("the sums", values, sums),
    ):
        if actual.tobytes() != wanted.tobytes():
            raise MismatchError(f"{case.name}: {what} differ from NumPy's")
