"""Builds the CUDA sources for the CPU, and runs a function of scenarios.py on them."""

from custom_ops.builder.compiler import Unit, compile_units, host_compiler, link
from custom_ops.builder.cpu import cpu_units
from tests.sanitizers.tools import only_rules, overlay, run_sanitized

# Relative to custom_ops/, so that checkouts share their objects.
_FOLDER = "../tests/cuda/emulation"
_FLAGS = ("-std=c++17", "-O1", "-g1", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra")
_SANITIZERS = ("-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all")
_KERNEL_FLAGS = ("-ffp-contract=off", "-fno-strict-aliasing", f"-I{_FOLDER}")


def build_emulator(output, every_rule=False, fault=None):
    """By default it has plain SGD only, to be quick. `fault` is (file, right text, wrong text)."""
    overlays = [] if every_rule else [only_rules("Sgd"), "-O0"]
    overlays += [overlay(*fault)] if fault else []
    command = (*host_compiler(), *_FLAGS)
    units = [
        Unit(f"{_FOLDER}/kernels.cc", (*command, *_SANITIZERS, *_KERNEL_FLAGS, *overlays)),
        Unit(f"{_FOLDER}/runtime.cc", command),
        Unit(f"{_FOLDER}/block.cc", command),
        *cpu_units(),
    ]
    objects = map(str, compile_units(units))
    link([*host_compiler(), "-shared", "-pthread", *_SANITIZERS, *objects], output)
    return output


def run_scenario(library, name, *arguments):
    return run_sanitized("asan", "tests.cuda.scenarios", library, name, *arguments)
