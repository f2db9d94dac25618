"""Builds the kernels for this machine's GPU, checks them and times them.

Each section is a process of its own: after a fault on a GPU, a process can use it no more.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from importlib import util
from pathlib import Path

from custom_ops.builder.compiler import SOURCE_ROOT, BuildError
from custom_ops.builder.cuda import require_toolkit
from tests.gpu_check.build import build
from tests.gpu_check.sections import SKIPPED

_SECONDS = 570  # For everything, the build included.
_SECTION_SECONDS = 240  # So that one that hangs leaves time for the others.
_SANITIZERS = ("memcheck", "racecheck")
_SECTIONS = {
    "cuda": ("kernels", "benchmark", "graphs", "large", "xla", "recipe", *_SANITIZERS),
    "cpu": ("kernels", "benchmark", "large", "xla", "recipe"),
}


class Check:
    def __init__(self, device, folder):
        self.deadline = time.monotonic() + _SECONDS
        self.device, self.folder = device, folder
        self.toolkit = _toolkit_for_this_gpu() if device == "cuda" else None
        self.library = build(folder / "kernels.so", self.toolkit)

    def run(self, name):
        """Returns the verdict."""
        if name in _SANITIZERS:
            return self._run_sanitizer(name)
        if name not in ("xla", "recipe"):
            return self._run_section(name, self.library)[0]
        if not util.find_spec("jax"):
            return "skipped (JAX is not installed)"
        try:
            library = build(self.folder / "handlers.so", self.toolkit, with_handlers=True)
        except BuildError as error:
            print(error)
            return "FAILED (the handlers do not compile)"
        return self._run_section(name, library, XLA_PYTHON_CLIENT_PREALLOCATE="false")[0]

    def _run_sanitizer(self, tool):
        beside_nvcc = Path(self.toolkit.nvcc).resolve().parent
        name = "compute-sanitizer"
        program = shutil.which(name) or shutil.which(name, path=beside_nvcc)
        if not program:
            return f"skipped ({name} is not installed)"
        prefix = [program, "--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=fusedopt"]
        # Libraries probe with calls that are meant to fail. Ours reports its own errors.
        prefix += ["--report-api-errors", "no"]
        # With PyTorch's cache, an overrun would land inside a larger allocation.
        verdict, printed = self._run_section(
            "sanitized", self.library, prefix, PYTORCH_NO_CUDA_MEMORY_CACHING="1"
        )
        return (
            f"skipped ({name} refuses this GPU)" if "Device not supported" in printed else verdict
        )

    def _run_section(self, name, library, prefix=(), **environment):
        seconds = min(self.deadline - time.monotonic(), _SECTION_SECONDS)
        if seconds <= 0:
            return "FAILED (no time was left)", ""
        module = [sys.executable, "-u", "-m", "tests.gpu_check.sections"]
        with subprocess.Popen(
            [*prefix, *module, name, self.device, str(library)],
            cwd=SOURCE_ROOT.parent,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,  # A sanitizer's child has to end with it.
        ) as process:
            try:
                printed = process.communicate(timeout=seconds)[0]
                verdict = {0: "passed", SKIPPED: "skipped"}.get(process.returncode, "FAILED")
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                printed, verdict = process.communicate()[0], "FAILED (out of time)"
            except KeyboardInterrupt:
                os.killpg(process.pid, signal.SIGKILL)
                raise
        print(printed, end="")
        return verdict, printed


def _toolkit_for_this_gpu():
    import torch

    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU. With --device cpu the same checks run on the CPU kernels.")
    toolkit = require_toolkit("{}.{}".format(*torch.cuda.get_device_capability()))
    print(f"{torch.cuda.get_device_name()}, CUDA {toolkit.release}, PyTorch {torch.__version__}")
    return toolkit


def main():
    parser = argparse.ArgumentParser(prog="python3 -m tests.gpu_check", description=__doc__)
    parser.add_argument("--device", choices=_SECTIONS, default="cuda")
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(_SECTIONS['cuda'])}")
    arguments = parser.parse_args()
    known = _SECTIONS[arguments.device]
    if unknown := set(arguments.sections) - set(known):
        parser.error(f"{arguments.device} has no section {', '.join(sorted(unknown))}")

    verdicts = {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            check = Check(arguments.device, Path(folder))
        except BuildError as error:
            sys.exit(f"The kernels could not be built: {error}")
        for name in arguments.sections or known:
            print(f"\n== {name}", flush=True)
            start = time.monotonic()
            verdicts[name] = check.run(name), time.monotonic() - start
    print()
    for name, (verdict, seconds) in verdicts.items():
        print(f"{name:10} {verdict}, {seconds:.0f} s")
    return any(verdict.startswith("FAILED") for verdict, _ in verdicts.values())


if __name__ == "__main__":
    sys.exit(main())
