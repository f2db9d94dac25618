"""Marks the tests by three lists of patterns, and by what this process can run."""

import re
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
    if config.args_source == config.ArgsSource.TESTPATHS:
        _require_matches("gpu_sample.txt", items)
    long, sample, cpu_only = (
        re.compile("|".join(each.pattern for each in patterns_in(name))).search
        for name in ("long_tests.txt", "gpu_sample.txt", "cpu_only_tests.txt")
    )
    for item in items:
        counts = item.get_closest_marker("softgpu")
        needs_gpu = counts or item.get_closest_marker("gpu")
        if ON_GPUS and sample(item.nodeid):
            item.add_marker(pytest.mark.sampled)
        elif long(item.nodeid) or (ON_GPUS and not needs_gpu):
            item.add_marker(pytest.mark.long)

        if counts and not softgpu.is_in_use():
            item.add_marker(pytest.mark.skip(reason="It needs `python -m tests.softgpu`."))
        elif needs_gpu and not ON_GPUS:
            item.add_marker(
                pytest.mark.skip(reason="It needs a GPU, or `python -m tests.softgpu`.")
            )
        elif ON_GPUS and cpu_only(item.nodeid):
            item.add_marker(pytest.mark.skip(reason="It is listed in cpu_only_tests.txt."))


def _require_matches(name, items):
    """Or a test that is renamed would leave the list unseen."""
    for pattern in patterns_in(name):
        if not any(pattern.search(item.nodeid) for item in items):
            raise pytest.UsageError(f"No test matches {pattern.pattern}, of {name}.")
