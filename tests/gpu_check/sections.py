"""The parts of the check. `python -m tests.gpu_check.sections NAME DEVICE LIBRARY` runs one."""

import sys
from functools import partial

from tests.gpu_check import codes, compression, narrow, pieces, sums
from tests.gpu_check.abi import KernelError, Library
from tests.gpu_check.cases import CASES, GROUPS, REPEATED
from tests.gpu_check.compare import MismatchError, check_case, check_same_bits, takes_no_norm

SKIPPED = 77  # An exit status.

# Where each array costs much: an allocation under a sanitizer, or an operand to compile.
_SMALL_CASES = [case for case in CASES.values() if case not in GROUPS["many"]]
_SAMPLE = [group[-1] for name, group in GROUPS.items() if name != "many"] + [
    CASES["clipnorm/lamb"],
    CASES["marks/lamb"],
    CASES["halves/adam"],
    CASES["matrices/adafactor"],
]

# Each section imports what it needs, as PyTorch and JAX are slow to load and need not meet.


def kernels(library, device):
    from tests.gpu_check.torch_backends import TorchBackend

    backend, cpu = TorchBackend(library, device), TorchBackend(library, "cpu")
    failures = _check("match the oracle", CASES.values(), partial(check_case, backend=backend))
    twice = partial(check_same_bits, backend=backend, other=backend)
    failures += _check("give the same bits twice", [*_SAMPLE, CASES["many_chunks/sgd"]], twice)
    failures += _check_exchanges(backend, compression.CASES)
    failures += _check("round accumulators", ["halves"], lambda _: sums.rounding(backend))
    if device == "cuda":
        failures += _check("sum a row in runs", ["padding"], lambda _: sums.runs(backend))
        as_cpu = partial(check_same_bits, backend=backend, other=cpu)
        failures += _check("give the CPU's bits", filter(takes_no_norm, _SMALL_CASES), as_cpu)
        rounds_alike = partial(narrow.check_same_bits, backends=[backend, cpu])
        failures += _check("round narrow state as the CPU does", narrow.CASES, rounds_alike)
        anywhere = partial(narrow.check_any_address, backend=backend)
        failures += _check("give the same bits at any address", narrow.FIXED_FORMATS, anywhere)
        backend.check_copy()
    return failures


def graphs(library, device):
    from tests.gpu_check.torch_backends import GraphBackend, TorchBackend

    direct, graph = TorchBackend(library, device), GraphBackend(library, device)
    check = partial(check_same_bits, backend=direct, other=graph)
    failures = _check("give the same bits from a CUDA graph", [*_SAMPLE, CASES["many/lamb"]], check)
    return failures + _check_exchanges(graph)


def large(library, device):
    import torch

    from tests.gpu_check.torch_backends import RepeatingBackend

    repeats = 513**2 if device == "cuda" else 4**2
    size = repeats * REPEATED[0].variables[0].shape[0]
    needed = 3 * 4 * size + 2**31  # Weight, gradient, slot, and room to compare.
    if device == "cuda" and torch.cuda.mem_get_info()[0] < needed:
        _skip(f"it needs {needed / 1e9:.0f} GB of free GPU memory")
    check = partial(check_case, backend=RepeatingBackend(library, device, repeats))
    return _check(f"match the oracle on {size:,} elements", REPEATED, check)


def _xla_backend(library, device):
    import jax

    from tests.gpu_check.xla_backend import XlaBackend

    if device == "cuda" and jax.default_backend() != "gpu":
        _skip("JAX sees no GPU")
    return XlaBackend(library, device)


def recipe(library, device):
    from tests.gpu_check.recipe import POLICIES, run

    check = partial(run, device=_xla_backend(library, device).device)
    return _check("train a transformer as Keras does", POLICIES, check)


def xla(library, device):
    backend = _xla_backend(library, device)
    check = partial(check_case, backend=backend)
    return _check("match the oracle through XLA's FFI", _SAMPLE, check) + _check_exchanges(backend)


def sanitized(library, device):
    from tests.gpu_check.torch_backends import TorchBackend

    backend = TorchBackend(library, device, guard=0)
    check = partial(check_case, backend=backend)
    return _check("match the oracle with no guards", _SAMPLE, check) + _check_exchanges(backend)


def benchmark(library, device):
    from tests.gpu_check.benchmark import run_benchmark

    run_benchmark(library, device)
    return 0


def _check_exchanges(backend, cases=compression.CASES[:1]):
    failures = _check("compress as NumPy does", cases, partial(compression.check, backend=backend))
    quantizes = partial(codes.check, backend=backend)
    failures += _check("quantize as NumPy does", codes.CASES[: len(cases)], quantizes)
    rounds = partial(narrow.check, backend=backend)
    failures += _check("round narrow state to a neighbour", narrow.CASES[: len(cases)], rounds)
    in_pieces = partial(pieces.check, backend=backend)
    return failures + _check(
        "update pieces as the oracle does", pieces.CASES[: len(cases)], in_pieces
    )


def _check(claim, cases, check):
    cases, failures = list(cases), 0
    for case in cases:
        try:
            check(case)
        except (MismatchError, KernelError) as error:
            failures += 1
            print(f"FAILED {getattr(case, 'name', case)}: {error}")
    print(f"{len(cases) - failures} of {len(cases)} cases {claim}")
    return failures


def _skip(reason):
    print(f"skipped: {reason}")
    sys.exit(SKIPPED)


if __name__ == "__main__":
    name, device, path = sys.argv[1:]
    sections = {
        each.__name__: each for each in (kernels, graphs, large, xla, recipe, sanitized, benchmark)
    }
    sys.exit(1 if sections[name](Library(path), device) else 0)
