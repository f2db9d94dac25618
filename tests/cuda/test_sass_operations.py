"""The model's interpreter gives CUDA's documented results, for what the kernels may come to use."""

import ctypes
import dataclasses

import ml_dtypes
import numpy as np
import pytest

from benchmarks.sass_model import launches
from benchmarks.sass_model.cubin import Cubin
from benchmarks.sass_model.execution import run_block
from benchmarks.sass_model.warp import Block
from custom_ops.builder.compiler import compile_units
from custom_ops.builder.cuda import UnusableToolkitError, require_toolkit
from tests.cuda.tools import lacking

THREADS = 64
_RANDOM = np.random.default_rng(0)
a, b, c = _RANDOM.integers(0, 1 << 32, (3, THREADS), np.uint32)
x, y = _RANDOM.normal(0, 100, (2, THREADS)).astype(np.float32)
g, h = _RANDOM.normal(0, 4, (2, THREADS, 2)).astype(np.float16)
lane, exact = np.arange(THREADS), x.astype(np.float64) * y + x


def parts(words, dtype):
    return words.view(dtype).reshape(THREADS, -1)


def rounded_down(values):
    nearest = values.astype(np.float32)
    return np.where(nearest > values, np.nextafter(nearest, np.float32(-np.inf)), nearest)


RESULTS = {
    "__dp4a(a, b, c)": (parts(a, "u1").astype("u4") * parts(b, "u1")).sum(1) + c,
    "__dp2a_hi(int(a), int(b), 5)": (parts(a, "i2").astype(int) * parts(b, "i1")[:, 2:]).sum(1) + 5,
    "__vmaxu2(a, b)": np.maximum(parts(a, "u2"), parts(b, "u2")),
    "__vmins2(a, b)": np.minimum(parts(a, "i2"), parts(b, "i2")),
    "__vadd2(a, b)": parts(a, "u2") + parts(b, "u2"),
    "max(max(int(a + b), int(c)), 0)": np.maximum((a + b).view("i4"), c.view("i4")).clip(0),
    "__umulhi(a, b)": a.astype(np.uint64) * b >> 32,
    "(1u << (a & 31)) - 1": (1 << (a & 31)) - 1,
    "__byte_perm(a, b, 0x7140)": np.hstack([parts(a, "u1"), parts(b, "u1")])[:, [0, 4, 1, 7]],
    "__funnelshift_l(a, b, c)": (b.astype(np.uint64) << 32 | a) << (c & 31) >> 32,
    "__ffs(a)": np.log2(a & -a).astype(int) + 1,
    "__clz(a >> 9)": 31 - np.log2(a >> 9).astype(int),
    "a / (b >> 20)": a // (b >> 20),
    "__float2int_rn(x)": np.rint(x).astype(int),
    "__float2uint_rd(x)": np.floor(x).clip(0).astype(int),
    "float(a >> 8 & 255)": parts(a, "u1")[:, 1].astype(np.float32),
    "float(short(a >> 16))": parts(a, "i2")[:, 1].astype(np.float32),
    "__uint2float_rz(a)": rounded_down(a.astype(np.float64)),
    "x > y ? 1.0f : 0.0f": (x > y).astype(np.float32),
    "__fmaf_rd(x, y, x)": rounded_down(exact),
    "__fmaf_ru(x, y, x)": -rounded_down(-exact),
    "__fadd_rd(x, -1e-30f)": np.nextafter(x, np.float32(-np.inf)),
    "__saturatef(x * 0.01f)": (x * np.float32(0.01)).clip(0, 1),
    "floorf(x)": np.floor(x),
    "x / y": x / y,
    "sqrtf(fabsf(x))": np.sqrt(np.abs(x)),
    "kTable[a & 3]": np.float32([1, 2, 3, 5])[a & 3],
    "__hfma2(g, h, __floats2half2_rn(1.5f, 2))": (g.astype(float) * h + [1.5, 2]).astype("f2"),
    "__hmul2(__low2half2(g), __habs2(h))": g[:, :1] * np.abs(h),
    "__hmax2(g, h)": np.maximum(g, h),
    "__hgt2(g, h)": (g > h).astype(np.float16),
    "__high2float(g)": g[:, 1].astype(np.float32),
    "__floats2half2_rn(x, y)": np.stack([x, y], 1).astype(np.float16),
    "__floats2bfloat162_rn(x, y)": np.stack([x, y], 1).astype(ml_dtypes.bfloat16),
    "__hmul2(__floats2bfloat162_rn(x, y), __float2bfloat162_rn(3))": (
        np.stack([x, y], 1).astype(ml_dtypes.bfloat16) * ml_dtypes.bfloat16(3)
    ),
    "__shfl_xor_sync(~0u, a, 2)": a[lane ^ 2],
    "__shfl_sync(~0u, a, 1, 4)": a[lane & ~3 | 1],
    "__ballot_sync(~0u, x > 0)": np.packbits(x > 0, bitorder="little").view("u4").repeat(32),
    "__syncthreads_count(x > 0)": np.full(THREADS, (x > 0).sum()),
}
_SOURCE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
__constant__ float kTable[] = {1, 2, 3, 5};
template <class T>
__device__ T& Word(unsigned* rows, int row) {
  return reinterpret_cast<T*>(rows)[row * blockDim.x + threadIdx.x];
}
#define KERNEL(name, ...)                                                                         \\
  extern "C" __global__ void name(unsigned* rows) {                                               \\
    unsigned a = Word<int>(rows, 1), b = Word<int>(rows, 2), c = Word<int>(rows, 3);              \\
    float x = Word<float>(rows, 4), y = Word<float>(rows, 5);                                     \\
    __half2 g = Word<__half2>(rows, 6), h = Word<__half2>(rows, 7);                               \\
    auto result = __VA_ARGS__;                                                                    \\
    Word<decltype(result)>(rows, 0) = result;                                                     \\
  }
"""


def words_of(values):
    if values.dtype.itemsize == 8:
        return values.astype(np.uint32)
    return np.ascontiguousarray(values).view(np.uint32).ravel()


@pytest.mark.long
@pytest.mark.parametrize("architecture", [75, 90])
def test_the_results_of_intrinsics(architecture, tmp_path):
    try:
        unit = require_toolkit(str(architecture)).units()[0]
    except UnusableToolkitError as error:
        lacking(f"a CUDA toolkit, but {error}")
    kernels = (f"KERNEL(k{number}, {text})\n" for number, text in enumerate(RESULTS))
    (source := tmp_path / "intrinsics.cu").write_text(_SOURCE + "".join(kernels))
    # From its own PTX, so that it has the newer instructions.
    command = (
        *(flag for flag in unit.command if "-gencode" not in flag),
        f"-arch=sm_{architecture}",
    )
    (compiled,) = compile_units([dataclasses.replace(unit, source=str(source), command=command)])
    cubin = Cubin(compiled, architecture)

    wrong = []
    for number, (text, expected) in enumerate(RESULTS.items()):
        memory = launches.Memory()
        rows = np.stack([words_of(each) for each in (a, a, b, c, x, y, g, h)])
        pointer = ctypes.c_uint64(memory.put(rows))
        launch = launches._launch(
            cubin.kernel(f"k{number}"), 1, THREADS, [ctypes.addressof(pointer)]
        )
        run_block(launch.kernel.code, Block(0, launch.banks, memory.bytes), range(THREADS // 32))
        if (memory.read(rows)[0] != words_of(expected)).any():
            wrong.append(text)
    assert not wrong
