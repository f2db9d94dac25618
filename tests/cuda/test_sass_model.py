"""The model of the kernels' speed follows the path that a real warp would take."""

import numpy as np
import pytest

from benchmarks.sass_model.cases import CASES
from benchmarks.sass_model.tracing import run_case
from tests.gpu_check import abi
from tests.gpu_check.build import build


@pytest.fixture(scope="module")
def cpu(tmp_path_factory):
    return abi.Library(build(tmp_path_factory.mktemp("cpu") / "kernels.so"))


@pytest.mark.long
@pytest.mark.parametrize("architecture", [75, 90])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_traced_warp_writes_the_values_of_the_cpu(case, architecture, modelled, cpu):
    run = run_case(modelled, case, architecture)
    arrays = list(run.call.tensors[0].arrays.values())
    arrays += [] if run.call.result is None else [run.call.result]
    before = [array.copy() for array in arrays]

    square_sum = np.zeros(1)
    step = cpu.step(run.call, lambda array, shifted: array.ctypes.data)
    step.square_sum = square_sum.ctypes.data
    cpu.run_on_cpu(step)

    if case.stage == abi.MEASURE:
        np.testing.assert_allclose(run.memory.read(run.memory.square_sum), square_sum, rtol=1e-6)
        return
    written = 0
    for old, expected in zip(before, arrays, strict=True):
        traced = run.memory.read(expected)
        changed = traced != old  # Most warps of the last launch have not run.
        np.testing.assert_array_equal(traced[changed], expected[changed])
        assert changed.any() == (expected != old).any()
        written = max(written, changed.sum())
    # Rounding leaves a few as they were.
    assert written >= (1 if case.stage == abi.SELECT else 0.9 * run.traces[-1].elements)
