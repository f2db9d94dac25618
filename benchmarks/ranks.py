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
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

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


class Rank:
    """A process, and the file that takes its output."""

    def __init__(self, process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
        self.process, self._log, self._offset = process, log.fileno(), 0

    def send(self, line: str) -> None:
        assert self.process.stdin
        self.process.stdin.write(f"{line}\n".encode())

    def read(self) -> str:
        """What it has printed since the last call."""
        new = os.pread(self._log, os.fstat(self._log).st_size - self._offset, self._offset)
        self._offset += len(new)
        return new.decode(errors="replace")


def run_ranks(
    count: int, arguments: Sequence[object], seconds: float, network: Network | None = None
) -> list[Outcome]:
    """Runs `python *arguments` on each rank. A stalled collective never times out by itself."""
    with start_ranks(count, arguments, seconds, network) as ranks:
        deadline = time.monotonic() + seconds
        while None in (statuses := [rank.process.poll() for rank in ranks]):
            if any(statuses):
                deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_A_FAILURE)
            if time.monotonic() > deadline:
                break
            time.sleep(0.1)
        return [Outcome(rank.process.poll(), rank.read()) for rank in ranks]


@contextlib.contextmanager
def start_ranks(
    count: int,
    arguments: Sequence[object],
    seconds: float,
    network: Network | None = None,
    environment: Mapping[str, str] | None = None,
) -> Iterator[list[Rank]]:
    """Gloo waits for up to `seconds`. Ranks that still run at the end are killed."""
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
        ranks = []
        for slot in slots:
            prefix = network.prefixes[slot.rank] if network.prefixes else ()
            log = stack.enter_context(tempfile.TemporaryFile())
            process = subprocess.Popen(
                [*prefix, sys.executable, *map(str, arguments)],
                bufsize=0,
                cwd=_ROOT,
                env={**os.environ, **shared, **create_slot_env_vars(slot), **(environment or {})},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            ranks.append(Rank(process, log))
        yield ranks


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
