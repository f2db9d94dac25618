"""The CUDA sources, run on the CPU under AddressSanitizer."""

import pytest

from tests.cuda.emulator import build_emulator, run_scenario
from tests.gpu_check.cases import GROUPS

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
        ("cuda/form.h", " || !IsAligned(tensor)", ""),
        "mixed/sgd",
        "misaligned address",
    ),
    "a barrier is missing": (
        ("cuda/kernels.h", "__syncthreads();", ""),
        "huge_clipnorm/sgd",
        "differs from the oracle",
    ),
}


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    return build_emulator(tmp_path_factory.mktemp("emulator") / "emulator.so")


def passes(emulator, *scenario):
    done = run_scenario(emulator, *scenario)
    assert done.returncode == 0, done.stdout
    assert done.stdout.endswith("scenario passed\n"), done.stdout
    return done.stdout


@pytest.mark.parametrize("group", GROUPS)
def test_cases_match_the_oracle_with_the_same_bits_in_any_order_of_threads(emulator, group):
    passes(emulator, "group", group)


def test_entries_and_codes_have_the_bits_of_numpy(emulator):
    passes(emulator, "compresses")


def test_rules_on_pieces_match_the_oracle(emulator):
    passes(emulator, "updates_pieces")


def test_narrow_state_is_rounded_to_a_neighbour_and_to_the_same_as_on_the_cpu(emulator):
    passes(emulator, "rounds_narrow_state")


def test_an_accumulator_is_rounded_as_on_the_cpu(emulator):
    passes(emulator, "rounds_accumulators")


def test_a_rows_duplicates_are_summed_in_runs(emulator):
    passes(emulator, "sums_in_runs")


def test_alignment_changes_no_bit(emulator):
    passes(emulator, "bits_at_any_address")


def test_offsets_and_rows_pass_two_to_the_31(emulator):
    passes(emulator, "past_two_to_the_31")


def test_an_error_is_reported_ends_the_step_and_restores_the_context(emulator):
    passes(emulator, "errors")


def test_copy_uses_the_context_of_its_stream(emulator):
    passes(emulator, "copy")


def test_hundreds_of_tensors_take_a_few_launches(emulator):
    assert passes(emulator, "launches").splitlines()[:-1] == [
        "ResNet-50 adam None: 2",
        "ResNet-50 adam global_clipnorm: 3",
        "ResNet-50 lamb global_clipnorm: 5",
        "BERT-large adam None: 3",
        "BERT-large adam global_clipnorm: 5",
        "BERT-large lamb global_clipnorm: 8",
    ]


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(tmp_path, name):
    fault, case, symptom = FAULTS[name]
    done = run_scenario(build_emulator(tmp_path / "faulty.so", fault), "cases", case)
    assert done.returncode != 0
    assert symptom in done.stdout, done.stdout
