"""What each process runs: it joins the others, and runs the tests whose ids come on its input."""

import os
import sys
from pathlib import Path

import pytest

PASSED, FAILED = "<the test has passed>", "<the test has failed>"


class OnRequest:
    def __init__(self, kind):
        self.kind, self.reports = kind, []

    def pytest_sessionstart(self):
        if self.kind == "ranks":
            import tensorflow as tf

            import tf_fusedopt.horovod as hvd

            hvd.init()
            if gpus := tf.config.list_physical_devices("GPU"):
                tf.config.set_visible_devices(gpus[hvd.local_rank() % len(gpus)], "GPU")
        else:
            from tests.distribution.worlds import workers

            workers()  # Before any other use of TensorFlow.

    def pytest_runtestloop(self, session):
        # On one rank, a file that is only for several may fail to be collected.
        items = {item.nodeid: item for item in session.items}
        for line in sys.stdin:
            self.reports.clear()
            session.config.hook.pytest_runtest_protocol(item=items[line.strip()], nextitem=None)
            # A skipped test has not passed.
            faults = [report.longreprtext for report in self.reports if not report.passed]
            print(*faults, FAILED if faults else PASSED, sep="\n", flush=True)
        return True

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)


if __name__ == "__main__":
    if os.environ.get("HOROVOD_RANK") == "1":  # So every test shows that the bits stay alike.
        os.environ["TF_FUSEDOPT_MAX_ISA"] = "baseline"
    kind = os.environ["JOB_KIND"]
    files = map(str, sorted(Path(__file__).parents[1].rglob(f"on_{kind}_*.py")))
    options = ["-qs", "--tb=short", "-p", "no:cacheprovider"]
    sys.exit(pytest.main([*options, *files], [OnRequest(kind)]))
