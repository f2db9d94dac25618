"""Fetches compilers from conda-forge, for a machine that has no conda."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from pathlib import Path

from custom_ops.builder.compiler import announce, cache_folder


def install(name: str, packages: Sequence[str]) -> Path:
    """Returns the folder `name` in the cache, with these packages and all that they need."""
    import rattler  # Only the builds that come here ask for it.

    home = cache_folder() / name
    announce(f"fetching {', '.join(packages)} from conda-forge into {home}")
    machine = rattler.VirtualPackage.detect()
    solved = asyncio.run(rattler.solve(["conda-forge"], packages, virtual_packages=machine))
    asyncio.run(rattler.install(solved, home, show_progress=False))
    return home
