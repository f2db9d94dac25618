"""The harness for GPUs, run on the CPU kernels."""

import subprocess
import sys
from importlib import util

import numpy as np
import pytest

from custom_ops.builder.compiler import SOURCE_ROOT
from tests.cuda.tools import lacking
from tests.gpu_check.build import build
from tests.gpu_check.shapes import MODELS

# A step that leaves the last element of each tensor out.
_WITH_A_FAULT = """
import runpy
from tests.gpu_check.abi import Library

def run_short(self, step, run=Library.run_on_cpu):
    for i in range(step.tensor_count):
        if step.tensors[i].row_size == 1 and step.tensors[i].size and not step.tensors[i].rows:
            step.tensors[i].size -= 1
    run(self, step)

Library.run_on_cpu = run_short
runpy.run_module("tests.gpu_check.sections", run_name="__main__")
"""
_ONE_EXPORTED_STEP = """
import sys
from tests.gpu_check import abi, recipe, xla_backend

device = xla_backend.XlaBackend(abi.Library(sys.argv[1]), "cpu").device
print(*recipe.Trainer("mixed_float16-int8", device).losses(2))
"""


def python(*arguments):
    for package in ("torch", "jax"):
        if not util.find_spec(package):
            lacking(package)
    return subprocess.run(
        [sys.executable, *arguments], cwd=SOURCE_ROOT.parent, capture_output=True, text=True
    )


@pytest.mark.long
@pytest.mark.parametrize("section", ["kernels", "benchmark", "large", "xla", "recipe"])
def test_a_section_passes_on_the_cpu(section):
    done = python("-m", "tests.gpu_check", "--device", "cpu", section)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1].split(",")[0].split() == [section, "passed"]


@pytest.mark.long
def test_an_exported_step_still_fits_the_handler(tmp_path):
    """If not, `make benchmark ARGS=h100` exports them again."""
    done = python("-c", _ONE_EXPORTED_STEP, str(build(tmp_path / "kernels.so", with_handlers=True)))
    assert done.returncode == 0, done.stderr
    first, second = map(float, done.stdout.split())
    assert second < first - 0.5


def test_a_wrong_result_fails_its_section(tmp_path):
    done = python("-c", _WITH_A_FAULT, "large", "cpu", str(build(tmp_path / "kernels.so")))
    assert done.returncode == 1
    assert "0 of 2 cases" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("model", "tensors", "elements"),
    [("ResNet-50", 161, 25_557_032), ("BERT-large", 391, 335_141_888)],
)
def test_the_benchmark_has_the_published_sizes(model, tensors, elements):
    assert (len(MODELS[model]), np.sum(MODELS[model])) == (tensors, elements)
