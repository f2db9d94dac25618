"""Runs the benchmarks, and writes their tables and charts into docs/."""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]
# A page of docs/ holds each one's output between `<!-- figures: name -->` and `<!-- end -->`.
_COMMANDS = {
    "recipe": "recipe plain onednn xla window mixed --rounds 9",
    "h100": "h100",
    "muon-race": "muon",
    "muon-defaults": "muon.defaults",
    "muon-step": "muon.step",
    "muon-fine-tuning": "muon.fine_tuning",
    "kernel-model": "sass_model --summary",
    "gpu-counts": "gpu_counts",
    "formats": "formats --no-torchao",
    "saving": "saving",
    "resnet": "step --chart docs/step.png",
    "monitor": "monitor",
    "own-rule": "own_rule",
    "sparse": "step sparse lazy",
    "fit": "fit --chart docs/fit.png",
    "dgc-link": "dgc exchange --rate 1000",
    "dgc-accuracy": "dgc_accuracy",
    "distributed": "distributed",
    "slow-links": "slow_links decoder",
    "slow-links-fashion": "slow_links fashion --seeds 1",
}
# Nothing in the first two depends on the machine that runs them, and the last has other versions.
_WITHOUT_MACHINE = ("kernel-model", "gpu-counts", "muon-fine-tuning")


def _machine() -> str:
    from tf_fusedopt._backends import library

    cpu = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    packages = {"TensorFlow": "tensorflow", "Keras": "keras", "PyTorch": "torch"}
    versions = ", ".join(f"{name} {metadata.version(each)}" for name, each in packages.items())
    cores = f"{os.cpu_count()} cores of {cpu[1] if cpu else 'a CPU'}"
    return f"Measured on {cores} ({library.load().instruction_set}). {versions}."


def write_into_docs(name: str, text: str, docs: Path = _ROOT / "docs") -> None:
    opening = f"<!-- figures: {name} -->\n"
    (page,) = (each for each in docs.rglob("*.md") if opening in each.read_text())
    before, _, rest = page.read_text().partition(opening)
    page.write_text(f"{before}{opening}\n{text.strip()}\n\n{rest[rest.index('<!-- end -->') :]}")


def main() -> int | str:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", default=list(_COMMANDS), help=" ".join(_COMMANDS))
    names = parser.parse_args().names
    if unknown := set(names) - set(_COMMANDS):
        parser.error(f"unknown benchmarks: {', '.join(sorted(unknown))}")
    failed = []
    for name in names:
        print(f"python -m benchmarks.{_COMMANDS[name]}", flush=True)
        command = [sys.executable, "-m", *f"benchmarks.{_COMMANDS[name]}".split()]
        done = subprocess.run(command, cwd=_ROOT, stdout=subprocess.PIPE, text=True)
        print(done.stdout, flush=True)
        if done.returncode == 0:
            machine = "" if name in _WITHOUT_MACHINE else _machine()
            write_into_docs(name, f"{done.stdout.strip()}\n\n{machine}")
        else:
            failed.append(name)
    return f"These failed, and keep their old figures: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
