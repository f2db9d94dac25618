"""Decides which tests `make test` leaves to `make test-all`, and which this process can run."""

import itertools
import re
from collections import defaultdict
from pathlib import Path

import pytest

from tests import softgpu
from tests.devices import ON_GPUS

_AS_REGEX = str.maketrans({"*": ".*", "{": "(", ",": "|", "}": ")", "[": r"\[", ".": r"\."})


def patterns_in(name):
    lines = Path(__file__).with_name(name).read_text().splitlines()
    return [re.compile(line.translate(_AS_REGEX)) for line in lines if line[0] != "#"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if is_whole_run := config.args_source == config.ArgsSource.TESTPATHS:
        _require_matches("gpu_sample.txt", items)
    sample, cpu_only = (
        re.compile("|".join(each.pattern for each in patterns_in(name))).search
        for name in ("gpu_sample.txt", "cpu_only_tests.txt")
    )
    swept = _beyond_their_sweep(items, is_whole_run)
    for item in items:
        counts = item.get_closest_marker("softgpu")
        needs_gpu = counts or item.get_closest_marker("gpu")
        if ON_GPUS and sample(item.nodeid):
            item.add_marker(pytest.mark.sampled)
        elif item in swept or (ON_GPUS and not needs_gpu):
            item.add_marker(pytest.mark.long)

        if counts and not softgpu.is_in_use():
            item.add_marker(pytest.mark.skip(reason="It needs `python -m tests.softgpu`."))
        elif needs_gpu and not ON_GPUS:
            item.add_marker(
                pytest.mark.skip(reason="It needs a GPU, or `python -m tests.softgpu`.")
            )
        elif ON_GPUS and cpu_only(item.nodeid):
            item.add_marker(pytest.mark.skip(reason="It is listed in cpu_only_tests.txt."))


def _beyond_their_sweep(items, is_whole_run):
    """The cases that `pytest.mark.sweep` leaves out."""
    functions, left_out = defaultdict(list), set()
    for item in items:
        if item.get_closest_marker("sweep"):
            functions[item.function].append(item)
    for cases in functions.values():
        chosen = cases[0].get_closest_marker("sweep").args
        if isinstance(chosen[0], int):
            kept = _most_varied(cases, chosen[0])
        else:
            kept = [case for case in cases if any(part in case.callspec.id for part in chosen)]
        if not kept and is_whole_run:
            raise pytest.UsageError(f"The sweep of {cases[0].originalname} matches no case.")
        left_out |= set(cases) - set(kept)
    return left_out


def _most_varied(cases, count):
    """Each next one brings the most values, and then pairs of values, that the others lack."""
    # Each other number of ranks would start processes of its own.
    cases = [case for case in cases if case.callspec.params.get("ranks", 2) == 2] or cases

    def features(case):
        values = list(enumerate(case.callspec.id.split("-")))
        return {values[0]}, set(values), set(itertools.combinations(values, 2))

    left, seen, kept = {case: features(case) for case in cases}, set(), []
    while left and len(kept) < count:
        kept.append(max(left, key=lambda case: [len(kind - seen) for kind in left[case]]))
        seen.update(*left.pop(kept[-1]))
    return kept


def _require_matches(name, items):
    """Or a test that is renamed would leave the list unseen."""
    for pattern in patterns_in(name):
        if not any(pattern.search(item.nodeid) for item in items):
            raise pytest.UsageError(f"No test matches {pattern.pattern}, of {name}.")
