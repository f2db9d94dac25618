"""The CPU kernels under AddressSanitizer with UBSan, and under ThreadSanitizer."""

import pytest

from custom_ops.builder.compiler import Unit, compile_units, host_compiler, link
from custom_ops.builder.cpu import cpu_units
from tests.sanitizers.tools import only_rules, run_sanitized

# The rules differ in arithmetic alone. These have every number of slots and every kind of probe.
RULES = (
    "Sgd, Adam<false>, Adam<true>, Lamb, Lars, MomentumCorrection, Ftrl, "
    "Adafactor<false>, Adafactor<true>"
)
SANITIZERS = {
    "asan": ("address,undefined", "everything", "AddressSanitizer: heap-buffer-overflow"),
    "tsan": ("thread", "threaded", "ThreadSanitizer: data race"),
}


def build(output, sanitizers):
    checks = (f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all")
    # Forced inlining would multiply the checks, and the time to compile them.
    checked = cpu_units(("-O1", "-g1", "-Dalways_inline=unused", *checks, only_rules(RULES)))
    # The instruction sets share their loops, so the baseline stands for all.
    units = [
        plain if any(flag.startswith("-DFO_AVX") for flag in plain.command) else own
        for plain, own in zip(cpu_units(), checked, strict=True)
    ]
    units.append(Unit("../tests/sanitizers/threads.cc", checked[0].command))
    link(
        [*host_compiler(), "-shared", "-pthread", *checks, *map(str, compile_units(units))], output
    )
    return output


@pytest.mark.long
@pytest.mark.parametrize("runtime", SANITIZERS)
def test_the_kernels_are_clean_and_a_fault_is_seen(runtime, tmp_path, monkeypatch):
    sanitizers, workload, symptom = SANITIZERS[runtime]
    monkeypatch.setenv("TF_FUSEDOPT_MAX_ISA", "baseline")
    library = build(tmp_path / f"{runtime}.so", sanitizers)
    done = run_sanitized(runtime, "tests.sanitizers.workload", library, workload)
    assert (done.returncode, done.stdout) == (0, "passed\n"), done.stdout
    done = run_sanitized(runtime, "tests.sanitizers.workload", library, "faulty")
    assert done.returncode != 0
    assert symptom in done.stdout, done.stdout
