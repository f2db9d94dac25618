"""Elastic training under a real `horovodrun`. Its hosts are three spellings of loopback."""

import contextlib
import json
import os
import re
import subprocess
import sys

import psutil
import pytest

from tests.helpers import ROOT, assert_close, regression_data, small_model
from tests.horovod import elastic_job as job

pytestmark = pytest.mark.long

SECONDS = 1200
# Horovod's servers would listen on every address.
ON_LOOPBACK = """
import socketserver
bind = socketserver.TCPServer.server_bind
def on_loopback(server):
    server.server_address = "127.0.0.1", server.server_address[1]
    bind(server)
socketserver.TCPServer.server_bind = on_loopback
import sys
sys.modules.update(dict.fromkeys(["jax", "matplotlib"]))
"""


def horovodrun(folder, *arguments):
    (folder / "sitecustomize.py").write_text(ON_LOOPBACK)
    (folder / "hosts").write_text("localhost:1\n127.0.0.1:1\n")
    discover, log = folder / "discover.sh", folder / "log"
    discover.write_text(f"#!/bin/sh\ncat '{folder}/hosts'\n")
    discover.chmod(0o755)
    command = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "--network-interface", "lo"]
    command += ["-np", 2, "--min-np", 1, "--max-np", 3, "--host-discovery-script", discover]
    command += ["--gloo-timeout-seconds", 120, sys.executable, "-Xfaulthandler", *arguments]
    # With a cycle time, a Horovod that lacks our patch crashes when it starts again.
    settings = {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}", "HOROVOD_CYCLE_TIME": "5"}
    environment = os.environ | settings
    with log.open("w") as output:
        launcher = psutil.Popen(
            list(map(str, command)), cwd=ROOT, env=environment, stdout=output, stderr=output
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                launcher.wait(SECONDS)
        finally:
            if (status := launcher.poll()) is None:
                for each in (*launcher.children(recursive=True), launcher):
                    each.kill()
    assert status == 0, log.read_text()
    return log.read_text()


@pytest.mark.parametrize(("kind", "victim"), [("fit", 0), ("loop", 1)])
def test_a_rank_is_killed_and_two_join(kind, victim, tmp_path):
    horovodrun(tmp_path, "tests/horovod/elastic_job.py", kind, victim, tmp_path)
    survivor, *joined = (json.loads((tmp_path / f"rank{i}.json").read_text()) for i in range(3))
    # Only update 3, which came after the last commit, is taken twice.
    by_size = {2: range(1, 4), 1: range(3, 11), 3: range(11, 19)}
    assert survivor["steps"] == [[step, size] for size in by_size for step in by_size[size]]
    assert survivor["resets"] == [1, 3]
    for each in joined:
        assert each["steps"] == survivor["steps"][-8:]
        assert each["weights"] == survivor["weights"]

    expected, data = small_model(), regression_data(job.STEPS * job.BATCH)
    expected.compile(job.OPTIMIZERS[kind](), "mse")
    expected.fit(*data, job.BATCH, job.EPOCHS, shuffle=False, verbose=0)
    assert_close(survivor["weights"], [*expected.weights, *expected.optimizer.variables])


def test_the_example(tmp_path):
    output = horovodrun(tmp_path, "examples/horovod_elastic.py", "--epochs", 3)
    assert float(re.search(r"test accuracy ([\d.]+)%", output)[1]) > 88
