"""Keeps ranks or workers running, and hands them one test at a time. See process_main.py."""

import contextlib
import functools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tensorflow as tf

from tests.jobs.process_main import FAILED, PASSED

MAIN = ["-m", "tests.jobs.process_main"]
SECONDS = 600
SECONDS_AFTER_A_FAILURE = 20


class RanksFailedError(Exception):
    pass


class Jobs:
    """One job at a time. All share a folder, so that a job can resume from an earlier one."""

    def __init__(self):
        self.passed = set()
        self._job, self._ranks, self._stack = None, [], contextlib.ExitStack()

    @functools.cached_property
    def _folder(self):
        return tempfile.TemporaryDirectory()

    def run(self, test, size):
        if self._job != (job := ("workers" if "/on_workers_" in test else "ranks", size)):
            self._start(*job)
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
        self._job, self._ranks = None, []

    def _start(self, kind, size):
        from benchmarks.ranks import start_ranks  # It needs Horovod, which most tests do not.

        self.end()
        folder = Path(self._folder.name, kind + f"{size}" * (kind == "workers"))
        folder.mkdir(exist_ok=True)
        settings = {"SHARED_FOLDER": str(folder), "LEAN_IMPORTS": "1", "JOB_KIND": kind}
        if size <= 2:
            settings["HOROVOD_DYNAMIC_PROCESS_SETS"] = "0"  # They add to an idle rank's work.
        if kind == "ranks":
            job = start_ranks(size, MAIN, SECONDS, environment=settings)
        else:
            job = two_workers(settings | {"LOCAL_REPLICAS": str(size // 2)})
        self._job, self._ranks = (kind, size), self._stack.enter_context(job)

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
            (status or FAILED in output)
            and re.search("Horovod has been shut down|gloo|Collective", output)
            for rank, (status, output) in enumerate(zip(statuses, outputs, strict=True))
            if rank != 1
        )


@contextlib.contextmanager
def two_workers(settings):
    from benchmarks.ranks import Rank

    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in held]}
    with contextlib.ExitStack() as stack:
        workers = []
        for index in range(2):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            log, environment = stack.enter_context(tempfile.TemporaryFile()), {"TF_CONFIG": config}
            environment["CUDA_VISIBLE_DEVICES"] = _gpus_of(index, int(settings["LOCAL_REPLICAS"]))
            streams = {"bufsize": 0, "stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            process = subprocess.Popen(
                [sys.executable, *MAIN], env=os.environ | settings | environment, **streams
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            workers.append(Rank(process, log))
        yield workers


def _gpus_of(worker, count):
    """Workers share GPUs only if there are too few."""
    gpus = list(map(str, range(len(tf.config.list_physical_devices("GPU")))))
    if gpus and "CUDA_VISIBLE_DEVICES" in os.environ:
        gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    return ",".join(gpus[worker * count :][:count] or gpus[:count])
