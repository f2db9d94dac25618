"""Compiles sources to objects, through a cache that outlives the checkout."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

SOURCE_ROOT = Path(__file__).resolve().parents[1]

_QUOTED_INCLUDE = re.compile(r'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)
# A file with TensorFlow's headers takes about 2 GB to compile.
_MAX_JOBS = 4


class BuildError(RuntimeError):
    """The build lacks something, or a compiler failed."""


@dataclass(frozen=True)
class Unit:
    """One run of a compiler.

    Attributes:
        source: Relative to custom_ops/, or absolute.
        command: The compiler and its flags.
        outside_includes: Folders of system headers. Their paths are not in the cache key, so
            that all virtual environments share an object.
        outside_version: What identifies those headers in the key.
    """

    source: str
    command: tuple[str, ...]
    outside_includes: tuple[str, ...] = ()
    outside_version: str = ""


def announce(message: str) -> None:
    print(f"tf_fusedopt: {message}", file=sys.stderr, flush=True)


def host_compiler() -> tuple[str, ...]:
    return tuple(shlex.split(os.environ.get("CXX") or "c++"))


def cache_folder() -> Path:
    """Where objects are kept: TF_FUSEDOPT_CACHE, or the user's cache if it can be written."""
    if chosen := os.environ.get("TF_FUSEDOPT_CACHE"):
        Path(chosen).mkdir(parents=True, exist_ok=True)
        return Path(chosen).resolve()
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    try:
        (home / "tf_fusedopt").mkdir(parents=True, exist_ok=True)
        if os.access(home / "tf_fusedopt", os.W_OK):
            return home / "tf_fusedopt"
    except OSError:
        pass
    return Path(tempfile.mkdtemp(prefix="tf_fusedopt-"))


def run(command: Sequence[str]) -> str:
    """Runs a tool in custom_ops/, and returns all that it printed."""
    try:
        done = subprocess.run(
            command, cwd=SOURCE_ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
    except FileNotFoundError:
        raise BuildError(
            f"'{command[0]}' was not found. tf_fusedopt needs a C++17 compiler; CXX names it."
        ) from None
    if done.returncode != 0:
        raise BuildError(f"{shlex.join(command)}\n{done.stdout}")
    return done.stdout


def compile_units(units: Iterable[Unit]) -> list[Path]:
    """Returns each unit's object. What its compiler printed lies beside it, as `.log`."""
    folder = cache_folder() / "objects"
    folder.mkdir(exist_ok=True)
    jobs = int(os.environ.get("MAX_JOBS") or min(os.cpu_count() or 1, _MAX_JOBS))
    with ThreadPoolExecutor(jobs) as pool:
        return list(pool.map(functools.partial(_compile, folder=folder), units))


def link(command: Sequence[str], output: Path) -> None:
    """Replaces `output` in one move, so that a process that has it loaded is not harmed."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        linked = Path(scratch).resolve() / output.name
        run([*command, "-o", str(linked)])
        linked.replace(output)


def _compile(unit: Unit, folder: Path) -> Path:
    target = folder / f"{Path(unit.source).stem}-{_fingerprint(unit)}.o"
    if target.exists():
        return target
    announce(f"compiling {unit.source}")
    includes = [flag for path in unit.outside_includes for flag in ("-isystem", path)]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        partial = Path(scratch) / target.name
        printed = run([*unit.command, "-I.", *includes, "-c", unit.source, "-o", str(partial)])
        target.with_suffix(".log").write_text(printed)
        partial.replace(target)
    return target


def _fingerprint(unit: Unit) -> str:
    # The compiler's folder is left out: pip puts nvcc's wheel in a new one for each build.
    command = (Path(unit.command[0]).name, *unit.command[1:])
    digest = hashlib.sha256(
        repr((command, _version_of(unit.command[0]), unit.outside_version)).encode()
    )
    search = [SOURCE_ROOT / flag[2:] for flag in unit.command if flag.startswith("-I")]
    for path in _with_own_headers(SOURCE_ROOT / unit.source, [*search, SOURCE_ROOT]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:20]


def _with_own_headers(source: Path, search: Sequence[Path]) -> list[Path]:
    found = [source]
    for path in found:
        for name in _QUOTED_INCLUDE.findall(path.read_text()):
            candidates = (folder / name for folder in (path.parent, *search))
            header = next((file.resolve() for file in candidates if file.is_file()), None)
            if header and header not in found:
                found.append(header)
    return found


@functools.cache
def _version_of(compiler: str) -> str:
    return run([compiler, "--version"])
