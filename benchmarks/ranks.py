"""Starts Horovod ranks on this machine. Unlike `horovodrun`, it listens on one address only."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from horovod.runner.common.util.hosts import get_host_assignments, parse_hosts
from horovod.runner.gloo_run import create_run_env_vars, create_slot_env_vars
from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

_ROOT = Path(__file__).resolve().parents[1]
_SECONDS_AFTER_A_FAILURE = 60
_MARK = "report: "


class Network(NamedTuple):
    address: str = "127.0.0.1"  # Of the rendezvous.
    interface: str = "lo"
    prefixes: Sequence[Sequence[str]] = ()  # For each rank, a command that runs it somewhere.


class Outcome(NamedTuple):
    status: int | None  # None: it ran out of time.
    output: str


def run_ranks(
    count: int, arguments: Sequence[object], seconds: float, network: Network | None = None
) -> list[Outcome]:
    """Runs `python *arguments` on each rank. A stalled collective never times out by itself."""
    network = network or Network()
    # Ranks that share a host's name talk over loopback.
    hosts = ",".join(f"host{i}:1" for i in range(len(network.prefixes))) or f"localhost:{count}"
    slots = get_host_assignments(parse_hosts(hosts), count)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(
            RendezvousHTTPServer((network.address, 0), RendezvousHandler, 0)
        )
        server.init(slots)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.shutdown)
        shared = create_run_env_vars(network.address, [network.interface], str(server.server_port))
        search_path = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
        shared |= {"PYTHONPATH": search_path, "HOROVOD_GLOO_TIMEOUT_SECONDS": str(int(seconds))}
        logs = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in slots]
        ranks = []
        for slot, log in zip(slots, logs, strict=True):
            prefix = network.prefixes[slot.rank] if network.prefixes else ()
            command = [*prefix, sys.executable, *map(str, arguments)]
            environment = os.environ | shared | create_slot_env_vars(slot)
            ranks.append(
                subprocess.Popen(command, cwd=_ROOT, env=environment, stdout=log, stderr=log)
            )
            stack.enter_context(ranks[-1])
            stack.callback(ranks[-1].kill)
        deadline = time.monotonic() + seconds
        while None in (statuses := [rank.poll() for rank in ranks]) and time.monotonic() < deadline:
            if any(statuses):
                deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_A_FAILURE)
            time.sleep(0.1)
        for log in logs:
            log.seek(0)
        return [Outcome(rank.poll(), log.read()) for rank, log in zip(ranks, logs, strict=True)]


def init_with_horovods_fusion() -> None:
    """On a rank. Our `init` would lower the threshold, for plain Horovod too."""
    import tf_fusedopt.horovod as hvd

    os.environ.setdefault("HOROVOD_FUSION_THRESHOLD", str(128 << 20))
    hvd.init()


def report(value: Any) -> None:
    """On a rank: JSON for `reports_of`, among whatever else the rank prints."""
    print(_MARK + json.dumps(value), flush=True)


def reports_of(outcomes: Sequence[Outcome]) -> list[Any]:
    """Rank 0's."""
    lines = outputs_of(outcomes)[0].splitlines()
    return [json.loads(line.removeprefix(_MARK)) for line in lines if line.startswith(_MARK)]


def outputs_of(outcomes: Sequence[Outcome]) -> list[str]:
    """Raises unless every rank succeeded."""
    if any(outcome.status != 0 for outcome in outcomes):
        reports = (
            f"rank {i}, status {each.status}:\n{each.output}" for i, each in enumerate(outcomes)
        )
        raise RuntimeError("\n".join(reports))
    return [outcome.output for outcome in outcomes]
