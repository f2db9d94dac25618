"""The CUDA sources, compiled for the CPU. This shows what the software GPU cannot: that another
order of threads changes no bit, what AddressSanitizer finds, and what follows a failed launch.
"""

import pytest

from tests.cuda.emulator import build_emulator, run_scenario
from tests.gpu_check.cases import CASES, GROUPS

# The file, its text, the fault, a case, and how that case must fail.
FAULTS = {
    "a chunk overlaps the next": (
        ("cuda/kernels.h", "begin + job.items_per_chunk;", "begin + job.items_per_chunk + 4;"),
        "edges/sgd",
        "differs from the oracle",
    ),
    "a tail is read whole": (
        ("cuda/pack.h", "i < count ? from[i]", "i <= count ? from[i]"),
        "edges/sgd",
        "AddressSanitizer: heap-buffer-overflow",
    ),
    "alignment is taken on trust": (
        ("cuda/form.h", "IsAligned(tensor);", "true;"),
        "whole_mixed/sgd",
        "misaligned address",
    ),
    "a barrier is missing": (
        ("cuda/kernels.h", "__syncthreads();\n  if (threadIdx.x == 0)", "if (threadIdx.x == 0)"),
        "huge_clipnorm/sgd",
        "differs from the oracle",
    ),
}


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    return build_emulator(tmp_path_factory.mktemp("emulator") / "emulator.so")


@pytest.fixture(scope="module")
def with_every_rule(tmp_path_factory):
    return build_emulator(tmp_path_factory.mktemp("emulator") / "emulator.so", every_rule=True)


def passes(emulator, *scenario):
    done = run_scenario(emulator, *scenario)
    assert done.returncode == 0, done.stdout
    assert done.stdout.endswith("scenario passed\n"), done.stdout


@pytest.mark.long
def test_sgd_gives_the_same_bits_in_any_order_of_threads(emulator):
    small = [name for name, case in CASES.items() if case not in GROUPS["many"]]
    passes(emulator, "cases", *(name for name in small if name.endswith("/sgd")))
    passes(emulator, "accumulates")
    passes(emulator, "stages", "codes")


@pytest.mark.long
@pytest.mark.parametrize("group", GROUPS)
def test_every_rule_gives_the_same_bits_in_any_order_of_threads(with_every_rule, group):
    passes(with_every_rule, "group", group)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["entries", "pieces"])
def test_every_rules_exchange_takes_any_order_of_threads(with_every_rule, kind):
    passes(with_every_rule, "stages", kind)


@pytest.mark.long
def test_every_rules_narrow_state_takes_any_order_of_threads(with_every_rule):
    passes(with_every_rule, "rounds_narrow_state")


@pytest.mark.long
def test_offsets_and_rows_pass_two_to_the_31(emulator):
    passes(emulator, "past_two_to_the_31")


def test_an_error_is_reported_ends_the_step_and_restores_the_context(emulator):
    passes(emulator, "errors")


def test_copy_uses_the_context_of_its_stream(emulator):
    passes(emulator, "copy")


@pytest.mark.long
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(tmp_path, name):
    fault, case, symptom = FAULTS[name]
    done = run_scenario(build_emulator(tmp_path / "faulty.so", fault=fault), "cases", case)
    assert done.returncode != 0
    assert symptom in done.stdout, done.stdout
