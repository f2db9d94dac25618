"""A network namespace for each rank, on links of limited speed. Needs root, and iproute2."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.ranks import Network

_SWITCH = "10.0.0.254"
FIRST_RANK = "10.0.0.1"
_BURST_SECONDS = 0.004


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def enter_own_network() -> None:
    """Starts this program again, in a namespace that it may change."""
    if not os.environ.get("IN_OWN_NETWORK"):
        os.execvpe(
            "unshare", ["unshare", "--net", *sys.orig_argv], os.environ | {"IN_OWN_NETWORK": "1"}
        )


@contextlib.contextmanager
def limited_links(ranks: int, megabits: float | None) -> Iterator[Network]:
    """Each rank sends at most so many a second. Call it after `enter_own_network`."""
    with contextlib.ExitStack() as stack:
        _run("ip link add wire type bridge")
        stack.callback(_run, "ip link delete wire")
        _switch_on("", _SWITCH)
        prefixes = []
        for rank in range(ranks):
            name = f"tf_fusedopt_{os.getpid()}_{rank}"
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns delete {name}")
            _run(f"ip link add port{rank} master wire up type veth peer name wire netns {name}")
            stack.callback(_run, f"ip link delete port{rank}")
            _switch_on(inside := f"ip netns exec {name}", f"10.0.0.{rank + 1}")
            if megabits:
                burst = round(megabits * 1e6 / 8 * _BURST_SECONDS)
                limit = f"rate {megabits}mbit burst {burst} latency 500ms"
                _run(f"{inside} tc qdisc add dev wire root tbf {limit}")
            prefixes.append(inside.split())
        yield Network(_SWITCH, "wire", prefixes)


def _switch_on(prefix: str, address: str) -> None:
    _run(f"{prefix} ip address add {address}/24 dev wire")
    _run(f"{prefix} ip link set lo up")
    _run(f"{prefix} ip link set wire up")


def start_torch_group() -> None:
    """On a rank. Its namespace is the benchmark's own, so the port is free."""
    import torch

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["HOROVOD_GLOO_IFACE"]
    rank, size = (int(os.environ[f"HOROVOD_{name}"]) for name in ("RANK", "SIZE"))
    torch.distributed.init_process_group(
        "gloo", f"tcp://{FIRST_RANK}:29500", rank=rank, world_size=size
    )
