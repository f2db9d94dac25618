"""`python -m custom_ops.builder.release` builds and checks a release's wheel and sdist, in dist/.

It fetches its own compilers, so the wheel does not depend on the machine that builds it.
"""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from custom_ops.builder import conda_forge
from custom_ops.builder.compiler import SOURCE_ROOT, run
from custom_ops.builder.library import TENSORFLOW_LIBRARIES

# That of TensorFlow's own wheels.
_PLATFORM = "manylinux_2_27_x86_64"
# CUDA 12 serves more drivers and GPUs than 13. The sysroot holds an old glibc.
_COMPILERS = ("cuda-nvcc-impl=12.9", "gxx_impl_linux-64=12", "sysroot_linux-64=2.17")
# The latest that the platform promises.
_LIBSTDCXX = "libstdcxx-ng=7"
_PYPI_MAX_BYTES = 100_000_000


def main() -> None:
    dist = SOURCE_ROOT.parent / "dist"
    shutil.rmtree(dist, ignore_errors=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # It builds the wheel from the sdist, so no leftover in the checkout gets into it.
        _run_module("build", "--outdir", scratch, SOURCE_ROOT.parent, **_settings(scratch))
        (plain,), (sdist,) = scratch.glob("*.whl"), scratch.glob("*.tar.gz")
        excluded = [f"--exclude={library}" for library in TENSORFLOW_LIBRARIES]
        platform = ("--plat", _PLATFORM, "--only-plat")
        _run_module("auditwheel", "repair", *platform, *excluded, "--wheel-dir", dist, plain)
        shutil.move(sdist, dist)
    _run_module("twine", "check", "--strict", *dist.iterdir())
    (wheel,) = dist.glob("*.whl")
    size = wheel.stat().st_size
    if size > _PYPI_MAX_BYTES:
        sys.exit(f"{wheel} has {size:,} bytes, and PyPI takes at most {_PYPI_MAX_BYTES:,}.")
    print(f"Built {wheel} ({size / 1e6:.1f} MB).")


def _settings(scratch: Path) -> dict[str, str]:
    tools = conda_forge.install("release-compilers", _COMPILERS)
    libstdcxx = conda_forge.install("release-libstdcxx", [_LIBSTDCXX]) / "lib/libstdc++.so.6"
    compiler = str(tools / "bin/x86_64-conda-linux-gnu-g++")
    # GCC's own, as conda-forge's would write the compiler's folder into each library's RPATH.
    specs = scratch / "specs"
    specs.write_text(run([compiler, "-dumpspecs"]))
    # As manylinux's compilers do: the libraries share the system's libstdc++ with TensorFlow, and
    # carry a private copy of only those functions that an old one lacks.
    old_libstdcxx = [str(libstdcxx), "-static-libstdc++", "-Wl,--exclude-libs,ALL"]
    return {
        "CXX": shlex.quote(compiler),
        "LDFLAGS": shlex.join([f"-specs={specs}", *old_libstdcxx]),
        "CUDA_HOME": str(tools),
        "TF_FUSEDOPT_CUDA": "1",
        "TF_FUSEDOPT_CUDA_ARCHS": "all",
        "TF_FUSEDOPT_TENSORFLOW": "",
    }


def _run_module(module: str, *arguments: str | Path, **settings: str) -> None:
    # With -P, as the checkout may hold a folder named `build`.
    command = [sys.executable, "-P", "-m", module, *arguments]
    if subprocess.run(command, env=os.environ | settings).returncode != 0:
        sys.exit(f"`{module}` failed. Its output is above.")


if __name__ == "__main__":
    main()
