"""Builds the wheel of this checkout and of others from an empty cache, as a first install does."""

from __future__ import annotations

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.output import print_table, three_digits


def _processor_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def _build(checkout: Path, scratch: Path) -> list[float]:
    """The processor time, which other work on the machine disturbs least, and the wheel's MB."""
    source = scratch / "source"
    shutil.copytree(checkout, source, ignore=shutil.ignore_patterns(".*", "build", "*.so"))
    command = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "."]
    environment = os.environ | {"TF_FUSEDOPT_CACHE": str(scratch / "cache")}
    start = _processor_seconds()
    subprocess.run(command, cwd=source, env=environment, check=True)
    (wheel,) = source.glob("*.whl")
    return [_processor_seconds() - start, wheel.stat().st_size / 1e6]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.install", description=__doc__)
    parser.add_argument("others", nargs="*", type=Path)
    rows = []
    for checkout in (Path(__file__).parents[1], *parser.parse_args().others):
        with tempfile.TemporaryDirectory() as scratch:
            rows.append([checkout.name, *map(three_digits, _build(checkout, Path(scratch)))])
    print_table(["Checkout", "Processor time, s", "Wheel, MB"], rows)


if __name__ == "__main__":
    main()
