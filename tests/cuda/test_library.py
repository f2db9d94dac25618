"""What nvcc and the linker make of the CUDA sources."""

import os
import re
import subprocess
import sys

import pytest

from benchmarks.sass_model.cases import CASES
from benchmarks.sass_model.gpus import GPUS
from benchmarks.sass_model.scheduler import estimate
from benchmarks.sass_model.tracing import run_case
from custom_ops.builder.compiler import SOURCE_ROOT, compile_units, run
from custom_ops.builder.headers import installed_headers
from custom_ops.builder.library import KERNELS, build_libraries, glue_name

_KERNEL_REPORT = re.compile(
    r"Compiling entry function '(\w+)' for 'sm_(\d+)'\n.*\n"
    r"\s*(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads"
)

_WITH_NO_GPU = """
import sys
import tensorflow as tf
from tests.gpu_check import abi

ops = tf.load_op_library(sys.argv[1])
weight, null = tf.Variable([1.0, 2.0]), tf.zeros(0)
inputs = [tf.constant(0, tf.int64), 0.5, 1.0, tf.zeros(5, tf.float64), *[null] * 5, tf.ones(2)]
ops.fused_opt_update(inputs, [weight.handle], rule="sgd", layout=[abi.DENSE])
print(weight.numpy().tolist())

library = abi.Library(sys.argv[1])
print(library.symbols.fo_cuda_build().decode())
try:
    library.run_on_gpu(abi.FoStep(stage=abi.UPDATE, accumulation_steps=1), None, None)
except abi.KernelError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def kernels(toolkit):
    """(name, architecture, bytes in local memory) of each kernel."""
    log = "".join(each.with_suffix(".log").read_text() for each in compile_units(toolkit.units()))
    reports = _KERNEL_REPORT.findall(log)
    assert len(reports) == log.count("Compiling entry function")
    assert {int(report[1]) for report in reports} == set(toolkit.architectures)
    return [
        (name, int(architecture), sum(map(int, local))) for name, architecture, *local in reports
    ]


@pytest.fixture(scope="module")
def library(toolkit, tmp_path_factory):
    """The glue, with the kernels beside it."""
    folder, tensorflow = tmp_path_factory.mktemp("library"), installed_headers()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TF_FUSEDOPT_CUDA", "1")
        build_libraries([tensorflow], folder)
    return folder / glue_name(tensorflow)


def test_no_kernel_spills_or_has_a_stack(kernels):
    assert [kernel for kernel in kernels if kernel[2]] == []


@pytest.mark.long
@pytest.mark.parametrize("architecture", [75, 90])
def test_the_usual_steps_take_kernels_of_at_most_80_registers(modelled, architecture):
    """So three blocks fit a multiprocessor. The general form takes twice as many."""
    for case in CASES:
        _, launches = modelled.record(case.call(1 << 14), architecture)
        assert max(launch.kernel.registers for launch in launches) <= 80, case.name
        assert not any("General" in launch.kernel.name for launch in launches), case.name


@pytest.mark.parametrize(
    ("name", "gpu", "milliseconds"),
    [
        ("AdamW, bfloat16 state", "H100", 6.3),
        ("AdamW, int8 state", "H100", 5.5),
        ("AdamW, int8 state, a remainder", "H100", 6.5),
        ("The norm of float16 gradients", "T4", 9.0),
    ],
)
def test_the_modelled_time_of_a_billion_weights_is_bounded(modelled, name, gpu, milliseconds):
    """The model counts cycles in the machine code, so it gives the same on every run."""
    (case,) = (case for case in CASES if case.name == name)
    (trace,) = run_case(modelled, case, GPUS[gpu].architecture).traces
    assert estimate(trace, GPUS[gpu]).milliseconds <= milliseconds


@pytest.mark.long
def test_the_libraries_neither_need_nor_offer_a_cuda_symbol(library):
    for path in (library, library.with_name(KERNELS)):
        for which in ("--undefined-only", "--defined-only"):
            listed = run(["nm", "-D", "--format=posix", which, str(path)])
            symbols = [line.split()[0] for line in listed.splitlines()]
            assert len(symbols) > 10
            assert [name for name in symbols if re.match(r"_*(cuda|cu[A-Z])", name)] == []
        assert "libcud" not in run(["readelf", "--dynamic", str(path)])


@pytest.mark.long
def test_with_no_gpu_the_library_updates_on_the_cpu_and_reports_a_launch(toolkit, library):
    done = subprocess.run(
        [sys.executable, "-c", _WITH_NO_GPU, str(library)],
        cwd=SOURCE_ROOT.parent,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    weight, build, error = done.stdout.splitlines()
    assert weight == "[0.5, 1.5]"
    assert build == f"CUDA {toolkit.release} for {' '.join(toolkit.targets)}"
    assert re.fullmatch(r"CUDA error \d+ while .+", error)
