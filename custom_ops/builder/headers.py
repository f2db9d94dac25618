"""TensorFlow's headers, which are all that a build needs of it."""

from __future__ import annotations

import os
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from custom_ops.builder.compiler import BuildError, announce, cache_folder, run

# For each supported minor version, the release whose headers are used. The C++ ABI changes only
# with the minor version. pyproject.toml requires the same range.
RELEASES = {"2.20": "2.20.0", "2.21": "2.21.0", "2.22": "2.22.1"}
# What `tf.sysconfig.get_compile_flags()` defines in each of them.
DEFINES = ("-D_GLIBCXX_USE_CXX11_ABI=1", "-DEIGEN_MAX_ALIGN_BYTES=64")

_INCLUDE = "tensorflow/include"
# One wheel serves every machine and Python, also those for which that release has none.
_WHEEL = (
    "--python-version=3.12",
    "--platform=manylinux_2_27_x86_64",
    "--platform=manylinux2014_x86_64",
)


@dataclass(frozen=True)
class Headers:
    release: str  # Such as "2.22.1".
    folder: Path

    @property
    def minor(self) -> str:
        return ".".join(self.release.split(".")[:2])


def installed_headers() -> Headers:
    """Those of this environment's TensorFlow, for work on the sources."""
    tensorflow = metadata.distribution("tensorflow")
    return Headers(tensorflow.version, Path(str(tensorflow.locate_file(_INCLUDE))))


def chosen_releases() -> list[str]:
    """Those that TF_FUSEDOPT_TENSORFLOW names, or else all."""
    minors = os.environ.get("TF_FUSEDOPT_TENSORFLOW", "").replace(",", " ").split()
    for minor in minors:
        if minor not in RELEASES:
            raise BuildError(
                f"TF_FUSEDOPT_TENSORFLOW has {minor!r}. Choose from {', '.join(RELEASES)}."
            )
    return [release for minor, release in RELEASES.items() if minor in minors or not minors]


def fetch_headers(release: str) -> Headers:
    """Takes them from the cache, or from tensorflow-cpu, whose wheel is the smaller by half."""
    home = cache_folder() / f"tensorflow-{release}"
    if not home.exists():
        announce(f"fetching the headers of TensorFlow {release} into {home}")
        with tempfile.TemporaryDirectory(dir=home.parent) as scratch:
            unpacked = Path(scratch, "unpacked")
            with zipfile.ZipFile(_download(f"tensorflow-cpu=={release}", scratch)) as wheel:
                headers = [name for name in wheel.namelist() if name.startswith(_INCLUDE)]
                wheel.extractall(unpacked, headers)
            if not home.exists():  # Another build may have finished first.
                unpacked.replace(home)
    return Headers(release, home / _INCLUDE)


def _download(requirement: str, folder: str) -> Path:
    # Without pip's cache, which would keep the whole wheel.
    options = ("--no-deps", "--no-cache-dir", *_WHEEL, "--dest", folder)
    try:
        run([sys.executable, "-P", "-m", "pip", "download", *options, requirement])
    except BuildError as error:
        raise BuildError(
            f"The build needs the headers of {requirement}, and could not download it:\n{error}\n"
            "That pip sees PIP_INDEX_URL, PIP_FIND_LINKS and pip's configuration files, but not "
            "the installer's options."
        ) from None
    (wheel,) = Path(folder).glob("*.whl")
    return wheel
