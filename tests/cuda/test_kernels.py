"""nvcc's PTX for the kernels, on the software GPU and through the C ABI."""

from dataclasses import replace

import numpy as np
import pytest

from tests import softgpu
from tests.cuda.backends import Cpu, DeviceMemory, SoftwareGpu
from tests.gpu_check import abi, codes, compression, narrow, pieces, sums
from tests.gpu_check.cases import CASES, EVERY_ARRAY, GROUPS
from tests.gpu_check.compare import check_case, takes_no_norm
from tests.gpu_check.shapes import MODELS
from tf_fusedopt._backends import library

pytestmark = pytest.mark.softgpu


@pytest.fixture
def gpu():
    with softgpu.counting() as counts:
        yield SoftwareGpu(abi.Library(library.load().path))
    assert counts.our_launches > 0


@pytest.fixture
def cpu(gpu):
    return Cpu(gpu.library)


@pytest.mark.sweep(
    "rules",
    "clips",
    "skips",
    "averages",
    "types",
    "alignment",
    "sparse",
    "padding",
    "windows",
    "whole",
    "factors",
    "powers",
    "empty",
)
@pytest.mark.parametrize("group", GROUPS)
def test_cases_match_the_oracle_and_without_a_norm_the_cpus_bits(group, gpu, cpu):
    for case in GROUPS[group]:
        is_alike = check_case(case, gpu) == check_case(case, cpu)
        assert is_alike or not takes_no_norm(case), f"{case.name} has other bits on the CPU"


@pytest.mark.parametrize("kind", [compression, codes, pieces], ids=["entries", "codes", "pieces"])
def test_the_stages_of_an_exchange_match_numpy(kind, gpu, cpu):
    for case in kind.CASES:
        kind.check(case, gpu)
        kind.check(case, cpu)


def test_narrow_state_is_rounded_to_a_neighbour_and_to_the_same_as_on_the_cpu(gpu, cpu):
    for case in narrow.CASES:
        narrow.check_same_bits(case, (gpu, cpu))


def test_each_kernel_with_fixed_formats_gives_the_bits_of_the_general_one(gpu):
    with softgpu.counting() as counts:
        for case in narrow.FIXED_FORMATS:
            narrow.check_any_address(case, gpu)
    # Ten sets of formats, for three rules' updates and for LAMB's two passes.
    assert sum("FixedFormats" in name for name in counts.kernels) == 10 * 5


def test_an_accumulator_is_rounded_as_on_the_cpu(gpu, cpu):
    assert sums.rounding(gpu) == sums.rounding(cpu)


def test_a_rows_duplicates_are_summed_in_runs(gpu):
    sums.runs(gpu)


def test_alignment_changes_no_bit(gpu):
    case = CASES["global_clipnorm/lamb"]
    moved = [replace(each, shifted=EVERY_ARRAY) for each in case.variables]
    assert check_case(case, gpu) == check_case(replace(case, variables=moved), gpu)


def test_hundreds_of_tensors_take_a_few_launches(gpu):
    steps = ("adam", None), ("adam", "global_clipnorm"), ("lamb", "global_clipnorm")
    assert {name: [launches_of(gpu, MODELS[name], *step) for step in steps] for name in MODELS} == {
        "ResNet-50": [2, 3, 5],
        "BERT-large": [3, 5, 8],
    }


def launches_of(gpu, sizes, rule, clip):
    """No kernel runs, so one address serves for every array."""
    names, memory = ("weight", "gradient", *abi.SLOTS[:2]), DeviceMemory(1)
    arrays = [np.broadcast_to(np.float32(0), size) for size in sizes]
    tensors = [abi.Tensor(abi.DENSE, 0, dict.fromkeys(names, each)) for each in arrays]
    inputs = dict.fromkeys(("micro_step", "learning_rate", "divisor", "settings"))
    call = abi.Call(abi.UPDATE, rule, inputs, tensors, abi.CLIPS.index(clip))
    step = gpu.library.step(call, lambda array, shifted: memory.address)
    softgpu.skip_above(0)
    try:
        with softgpu.counting() as counts:
            gpu.library.run_on_gpu(step, memory.address, None)
    finally:
        softgpu.skip_above(None)
    return counts.our_launches
