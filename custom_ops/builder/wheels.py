"""Builds a release's wheels: one for each TensorFlow, each with every GPU architecture."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from custom_ops.builder.compiler import SOURCE_ROOT
from custom_ops.builder.target import SUPPORTED


def build_wheel(tensorflow: str, folder: Path) -> None:
    settings = {
        "TF_FUSEDOPT_TENSORFLOW": tensorflow,
        "TF_FUSEDOPT_CUDA": "1",
        "TF_FUSEDOPT_CUDA_ARCHS": "all",
    }
    # From a copy, as setuptools would pack whatever an earlier build has left in build/.
    with tempfile.TemporaryDirectory() as scratch:
        ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so")
        sources = shutil.copytree(SOURCE_ROOT.parent, Path(scratch, "sources"), ignore=ignored)
        command = ["pip", "wheel", "--no-deps", "--wheel-dir", str(folder), str(sources)]
        subprocess.run([sys.executable, "-m", *command], env=os.environ | settings, check=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m custom_ops.builder.wheels", description=__doc__)
    parser.add_argument("--tensorflow", nargs="+", choices=SUPPORTED, default=SUPPORTED)
    parser.add_argument("--into", type=Path, default=Path("dist"))
    options = parser.parse_args()
    for tensorflow in options.tensorflow:
        build_wheel(tensorflow, options.into)


if __name__ == "__main__":
    main()
