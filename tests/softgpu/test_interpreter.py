"""The interpreter's own tests, which are programs in ptx/test/."""

import pytest

from custom_ops.builder.compiler import Unit, compile_units, host_compiler, link, run
from custom_ops.builder.cuda import require_toolkit
from tests.softgpu.build import ARITHMETIC, COMMAND, HERE, interpreter_units

pytestmark = pytest.mark.long

TESTS = HERE / "ptx/test"


@pytest.fixture
def passes(tmp_path):
    def passes(source, *arguments):
        command = (*COMMAND, *ARITHMETIC, "-frounding-math", "-I../tests/softgpu/ptx")
        objects = compile_units([Unit(str(TESTS / source), command), *interpreter_units()])
        link([*host_compiler(), *map(str, objects)], tmp_path / "program")
        return run([str(tmp_path / "program"), *arguments]).endswith(" checks, 0 failures\n")

    return passes


def test_each_instruction_gives_known_values_and_faults(passes):
    assert passes("instructions_test.cc")


def test_kernels_from_nvcc_give_what_the_host_does(passes, tmp_path):
    ptx, source = str(tmp_path / "kernels.ptx"), str(TESTS / "kernels.cu")
    run([require_toolkit().nvcc, "-std=c++17", "-arch=sm_90", "-ptx", source, "-o", ptx])
    assert passes("kernels_test.cc", ptx)
