"""The tests of on_ranks_*.py and on_workers_*.py are reported here, and run in real processes.

Each has two replicas, unless `pytest.mark.ranks` gives other numbers. Those are Horovod's ranks, or
they are shared among two workers.
"""

import os

import pytest

from tests.jobs.jobs import Jobs, RanksFailedError

# Starting ranks takes long, so the tests of one size run together.
SIZES_IN_ORDER = (2, 1, 3, 4)
JOBS = Jobs()


class RankTest(pytest.Item):
    def __init__(self, *, function, **options):
        super().__init__(**options)
        self.size = function.callspec.params["ranks"]
        self.own_markers, self.where = function.own_markers, function.reportinfo()

    def runtest(self):
        for needed in self.iter_markers("after"):
            earlier = f"{self.nodeid.partition('::')[0].rpartition('/')[0]}/{needed.args[0]}"
            if earlier not in JOBS.passed:
                JOBS.run(earlier, 2)
        if self.get_closest_marker("new_ranks"):
            JOBS.end()
        JOBS.run(self.nodeid, self.size)

    def repr_failure(self, excinfo):
        if isinstance(excinfo.value, RanksFailedError):
            return str(excinfo.value)
        return super().repr_failure(excinfo)

    def reportinfo(self):
        return self.where


def runs_on_ranks(node):
    return node.path.name.startswith(("on_ranks_", "on_workers_"))


@pytest.hookimpl(tryfirst=True)  # So that the ids are the same, whichever files are collected.
def pytest_generate_tests(metafunc):
    if runs_on_ranks(metafunc.definition):
        marker = metafunc.definition.get_closest_marker("ranks")
        metafunc.fixturenames.append("ranks")
        metafunc.parametrize("ranks", marker.args if marker else [2], ids="on{}".format)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    if "JOB_KIND" in os.environ:
        return
    on_ranks = [
        RankTest.from_parent(item.parent, name=item.name, function=item)
        for item in items
        if runs_on_ranks(item)
    ]
    on_ranks.sort(key=_place_of)
    # They take minutes. Begun last, they would leave the other worker of xdist with nothing to do.
    items[:] = [*on_ranks, *(item for item in items if not runs_on_ranks(item))]


def _place_of(item):
    """Those that end a job come last in it, and those that need a new one next."""
    is_last = "_endings" in item.nodeid or "a_rank_dies" in item.name or "was_killed" in item.name
    return "on_workers_" in item.nodeid, SIZES_IN_ORDER.index(item.size), is_last


def pytest_runtest_teardown(nextitem):
    if not isinstance(nextitem, RankTest):
        JOBS.end()


def pytest_sessionfinish():
    JOBS.end()
