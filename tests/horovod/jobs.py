"""Keeps ranks running, and hands them one test at a time. rank_main.py is the other side."""

import contextlib
import functools
import re
import signal
import tempfile
import time

from benchmarks.ranks import start_ranks
from tests.horovod.rank_main import FAILED, PASSED

SECONDS = 600
SECONDS_AFTER_A_FAILURE = 20


class RanksFailedError(Exception):
    pass


class Jobs:
    """One job at a time. All share a folder, so that a job can resume from an earlier one."""

    def __init__(self):
        self.passed = set()
        self._ranks, self._stack = [], contextlib.ExitStack()

    @functools.cached_property
    def _folder(self):
        return tempfile.TemporaryDirectory()

    def run(self, test, size):
        if len(self._ranks) != size:
            self._start(size)
        try:
            outputs = self._outputs_of(test)
            if "::test_a_rank_dies" in test:
                passed = self._ended_with_rank_1(outputs)
            else:
                passed = all(PASSED in output for output in outputs)
            if not passed:
                reports = (f"---- rank {rank}\n{output}" for rank, output in enumerate(outputs))
                raise RanksFailedError("\n".join(reports))
        except BaseException:
            self.end()  # The ranks may be out of step.
            raise
        self.passed.add(test)
        if "::test_a_rank_" in test:
            self.end()

    def end(self):
        self._stack.close()
        self._ranks = []

    def _start(self, size):
        self.end()
        settings = {"SHARED_FOLDER": self._folder.name, "LEAN_IMPORTS": "1"}
        if size <= 2:
            settings["HOROVOD_DYNAMIC_PROCESS_SETS"] = "0"  # They add to an idle rank's work.
        job = start_ranks(size, ["-m", "tests.horovod.rank_main"], SECONDS, environment=settings)
        self._ranks = self._stack.enter_context(job)

    def _outputs_of(self, test):
        """Waits until each rank has a verdict or has ended, or for a while after one has failed."""
        outputs = [""] * len(self._ranks)
        for rank in self._ranks:
            rank.send(test)
        deadline = time.monotonic() + SECONDS
        while time.monotonic() < deadline:
            ended = [rank.process.poll() is not None for rank in self._ranks]
            outputs = [
                so_far + rank.read() for so_far, rank in zip(outputs, self._ranks, strict=True)
            ]
            failed = [end or FAILED in output for end, output in zip(ended, outputs, strict=True)]
            if all(fail or PASSED in output for fail, output in zip(failed, outputs, strict=True)):
                break
            if any(failed):
                deadline = min(deadline, time.monotonic() + SECONDS_AFTER_A_FAILURE)
            time.sleep(0.02)
        return outputs

    def _ended_with_rank_1(self, outputs):
        """The others must fail, and not wait. Horovod raises or aborts, as the loss finds it."""
        statuses = [rank.process.poll() for rank in self._ranks]
        return statuses[1] == -signal.SIGKILL and all(
            (status or FAILED in output) and re.search("Horovod has been shut down|gloo", output)
            for rank, (status, output) in enumerate(zip(statuses, outputs, strict=True))
            if rank != 1
        )
