"""What each rank runs: it joins the others, and runs the tests whose ids come on its input."""

import os
import sys
from pathlib import Path

import pytest

PASSED, FAILED = "<the test has passed>", "<the test has failed>"


class OnRequest:
    def __init__(self):
        self.reports = []

    def pytest_runtestloop(self, session):
        import tf_fusedopt.horovod as hvd

        hvd.init()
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
    if os.environ["HOROVOD_RANK"] == "1":  # So every test shows that the bits stay alike.
        os.environ["TF_FUSEDOPT_MAX_ISA"] = "baseline"
    files = map(str, sorted(Path(__file__).parent.glob("on_ranks_*.py")))
    sys.exit(pytest.main(["-qs", "--tb=short", "-p", "no:cacheprovider", *files], [OnRequest()]))
