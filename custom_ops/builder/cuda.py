"""The CUDA part of the library: finds nvcc, and says how to compile and link with it."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from custom_ops.builder.compiler import BuildError, Unit, announce, host_compiler, run
from custom_ops.builder.gpus import OLDEST_ARCHITECTURE, Gpu, present_gpus
from custom_ops.builder.nvcc_download import downloaded_nvcc, requirements_for

_SUPPORTED_RELEASES = (12, 13)
# Machine code also runs on the later GPUs of its major version: that of sm_80 on sm_86 and sm_89.
_ALL_ARCHITECTURES = (70, 75, 80, 90, 100, 110, 120)
# Only a driver as new as the toolkit compiles its PTX. The GPUs after these all have a recent one.
_DEFAULT_ARCHITECTURES = (70, 75, 80, 90)

# Round as the CPU kernels do: no fused multiply-add, denormals flushed, exact quotients and roots.
_ARITHMETIC = ("-fmad=false", "-ftz=true", "-prec-div=true", "-prec-sqrt=true")
# From 2.41 on, glibc's extensions include functions such as cospi and rsqrt, which the toolkits of
# its time declare in another way. The kernels need none of those extensions.
_WITHOUT_GNU_EXTENSIONS = ("-U_GNU_SOURCE", "-D_DEFAULT_SOURCE")


class UnusableToolkitError(BuildError):
    """There is no nvcc, or none that can build the kernels."""


@dataclass(frozen=True)
class Toolkit:
    """A CUDA toolkit, and the GPUs to build for.

    Attributes:
        nvcc: The compiler's path.
        release: Such as "13.0".
        library_folder: Where its static runtime lies.
        architectures: Those that get machine code, such as 90 for sm_90.
        oldest: The oldest that it and the kernels support. Its PTX serves every later GPU.
        host_flags: What it needs to work with this machine's C++ compiler and headers.
    """

    nvcc: str
    release: str
    library_folder: Path
    architectures: tuple[int, ...]
    oldest: int
    host_flags: tuple[str, ...]

    @property
    def targets(self) -> list[str]:
        return [*(f"sm_{number}" for number in self.architectures), f"compute_{self.oldest}"]

    def units(self) -> list[Unit]:
        command = (
            self.nvcc,
            *self.host_flags,
            "-std=c++17",
            "-O2",
            "-DNDEBUG",
            f'-DFO_TARGETS="{" ".join(self.targets)}"',
            "-Xcompiler=-fPIC,-fvisibility=hidden",
            "-Xptxas=-v",  # Leaves each kernel's registers and spills in the log.
            "-Xfatbin=-compress-all",
            "--threads=0",
            "-Wno-deprecated-gpu-targets",
            *_ARITHMETIC,
            # Making PTX takes most of the time. The kernels use nothing that is newer than the
            # oldest GPU, so all machine code comes from one PTX.
            f"-gencode=arch=compute_{self.oldest},code=[{','.join(self.targets)}]",
        )
        return [Unit("cuda/run.cu", command), Unit("cuda/sort.cu", command)]

    def link_flags(self) -> list[str]:
        # The runtime is private to the library. It opens the driver itself, at its first call.
        runtime = self.library_folder / "libcudart_static.a"
        return [str(runtime), "-Wl,--exclude-libs,ALL", "-ldl", "-lrt"]


def build_requirements() -> list[str]:
    """Those that bring nvcc, unless a toolkit is here or CUDA is not wanted."""
    if _wanted() == "0":
        return []
    try:
        require_toolkit(_requested_architectures())
    except UnusableToolkitError as error:
        announce(f"fetching nvcc, as {error}")
        return requirements_for(_gpus_to_serve(_requested_architectures()))
    return []


def find_toolkit() -> Toolkit | None:
    """The toolkit that the build uses, or None for a build without CUDA. It prints which."""
    if _wanted() == "0":
        announce("building for CPU only, as TF_FUSEDOPT_CUDA is 0")
        return None
    try:
        toolkit = require_toolkit(_requested_architectures())
    except UnusableToolkitError as error:
        if _wanted() == "1":
            raise BuildError(f"TF_FUSEDOPT_CUDA is 1, but {error}.") from None
        if present_gpus():  # pip shows nothing of a build that succeeds.
            raise BuildError(
                f"This machine has a GPU, but the CUDA kernels cannot be built, as {error}.\n"
                "Name another toolkit in CUDA_HOME or another compiler in CXX, or set "
                "TF_FUSEDOPT_CUDA=0 to build for the CPU only."
            ) from None
        announce(f"building for CPU only, as {error}")
        return None
    targets = ", ".join(toolkit.targets)
    announce(f"building with CUDA {toolkit.release} for {targets}, by {toolkit.nvcc}")
    return toolkit


def require_toolkit(architectures: str = "") -> Toolkit:
    """Finds the first nvcc that works. `architectures` has the form of TF_FUSEDOPT_CUDA_ARCHS."""
    gpus = _gpus_to_serve(architectures)
    faults: list[str] = []
    for nvcc in filter(None, _candidates(gpus)):
        try:
            return _examine(os.path.abspath(nvcc), architectures, gpus)
        except UnusableToolkitError as error:
            announce(f"passing over a toolkit, as {error}")
            faults.append(str(error))
    raise UnusableToolkitError(
        ", and ".join(dict.fromkeys(faults))
        or "nvcc is neither in $CUDA_HOME/bin, nor on PATH, nor installed from NVIDIA's wheels"
    )


def _wanted() -> str:
    wanted = os.environ.get("TF_FUSEDOPT_CUDA", "")
    if wanted not in ("", "0", "1"):
        raise BuildError(f"TF_FUSEDOPT_CUDA must be 0 or 1, but is {wanted!r}.")
    return wanted


def _requested_architectures() -> str:
    return os.environ.get("TF_FUSEDOPT_CUDA_ARCHS", "").strip()


def _gpus_to_serve(architectures: str) -> list[Gpu]:
    # Who names architectures may be building for another machine.
    return [] if architectures else present_gpus()


def _candidates(gpus: Sequence[Gpu]) -> Iterator[str | None]:
    if home := os.environ.get("CUDA_HOME"):
        yield shutil.which("nvcc", path=Path(home, "bin"))
    yield shutil.which("nvcc")
    yield downloaded_nvcc(gpus)


def _examine(nvcc: str, architectures: str, gpus: Sequence[Gpu]) -> Toolkit:
    found = re.search(r"release ((\d+)\.\d+)", _ask(nvcc, "--version"))
    if not found or int(found[2]) not in _SUPPORTED_RELEASES:
        release = f"release {found[1]}" if found else "of no known release"
        raise UnusableToolkitError(f"{nvcc} is {release}, and the kernels need CUDA 12 or 13")
    for gpu in gpus:
        if not gpu.runs(found[1]):
            raise UnusableToolkitError(
                f"{nvcc} is release {found[1]}, which is too new for an sm_{gpu.architecture} GPU "
                f"with driver {gpu.driver}"
            )
    host_flags = _working_host_flags(nvcc)
    listed = re.findall(r"\bsm_(\d+)\b", _ask(nvcc, "--list-gpu-code"))
    known = sorted({int(number) for number in listed if int(number) >= OLDEST_ARCHITECTURE})
    chosen = _choose(architectures, gpus, known)
    return Toolkit(nvcc, found[1], _find_runtime(nvcc), tuple(sorted(chosen)), known[0], host_flags)


def _working_host_flags(nvcc: str) -> tuple[str, ...]:
    """Even an empty file fails if nvcc refuses the host's compiler or headers, or lacks a part."""
    flags = tuple(_host_compiler_flags())
    with tempfile.TemporaryDirectory() as scratch:
        empty = Path(scratch, "empty.cu")
        empty.touch()
        trial = ("-std=c++17", "-ptx", str(empty), "-odir", scratch)
        try:
            _ask(nvcc, *flags, *trial)
        except UnusableToolkitError:
            flags += _WITHOUT_GNU_EXTENSIONS
            _ask(nvcc, *flags, *trial)
    return flags


def _find_runtime(nvcc: str) -> Path:
    # nvcc may be a wrapper or a link, so it is asked where its toolkit is.
    settings = _ask(nvcc, *_host_compiler_flags(), "--dryrun", "-c", "cuda/run.cu")
    folders = [Path(folder) for folder in re.findall(r'"-L([^"]+)"', settings)]
    for top in re.findall(r"^#\$ TOP=(.+)$", settings, re.MULTILINE):
        folders += [Path(top, "lib64"), Path(top, "lib")]
    # Distributions put it among the system's libraries.
    folders.append(Path(run([*host_compiler(), "-print-file-name=libcudart_static.a"])).parent)
    for folder in folders:
        if (folder / "libcudart_static.a").is_file():
            return folder.resolve()
    raise UnusableToolkitError(f"the toolkit of {nvcc} has no libcudart_static.a")


def _choose(request: str, gpus: Sequence[Gpu], known: list[int]) -> set[int]:
    """A GPU that is newer than the toolkit is left to the PTX."""
    if request.lower() == "all":
        return set(_ALL_ARCHITECTURES).intersection(known)
    chosen = set()
    for word in re.findall(r"[^\s,;]+", request):
        found = re.fullmatch(r"(?:sm_)?(\d+)\.?(\d)", word)
        if not found or int(found[1] + found[2]) not in known:
            needs_cuda_12 = " sm_70 needs CUDA 12: see docs/installing.md."
            hint = "" if OLDEST_ARCHITECTURE in known else needs_cuda_12
            raise BuildError(
                f"TF_FUSEDOPT_CUDA_ARCHS has {word!r}. With this nvcc, choose from "
                f"{', '.join(f'sm_{number}' for number in known)}, or give 'all'.{hint}"
            )
        chosen.add(int(found[1] + found[2]))
    default = {gpu.architecture for gpu in gpus} or set(_DEFAULT_ARCHITECTURES)
    return chosen or default.intersection(known)


def _host_compiler_flags() -> list[str]:
    # nvcc takes one program: of "ccache g++ -m64", the compiler itself.
    programs = [word for word in host_compiler() if not word.startswith("-")]
    return [f"-ccbin={programs[-1]}"] if os.environ.get("CXX") else []


def _ask(nvcc: str, *flags: str) -> str:
    try:
        return run([nvcc, *flags])
    except BuildError as error:
        raise UnusableToolkitError(f"nvcc does not run: {str(error).strip()}") from None
