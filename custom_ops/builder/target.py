"""The TensorFlow to build for: that of the environment which the package goes into.

pip hides that environment from a build, by PYTHONPATH. A Python started with -E sees it again.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from custom_ops.builder.compiler import SOURCE_ROOT, BuildError

SUPPORTED = ("2.20", "2.21", "2.22")
KERAS_REQUIREMENT = "keras>=3.12,<4"
# TensorFlow allows a later one, but then fails to import.
NUMPY_REQUIREMENT = "numpy<2.6"

# With -P, as a folder of our sources is named tensorflow too.
_OWN_PYTHON = (sys.executable, "-P")
_OUTER_PYTHON = (sys.executable, "-P", "-E")


@dataclass(frozen=True)
class Target:
    """A TensorFlow.

    Attributes:
        name: Of its distribution, such as "tensorflow-cpu".
        minor: Such as "2.22". The library works with this minor version only.
        python: The command of a Python that imports it. None if it is not installed.
    """

    name: str
    minor: str
    python: tuple[str, ...] | None

    @property
    def requirement(self) -> str:
        return f"{self.name}=={self.minor}.*"

    @property
    def library_name(self) -> str:
        # The loader asks for this name, so it cannot open a library of another version.
        return f"_fusedopt_tf{self.minor}.so"

    @property
    def has_cuda(self) -> bool:
        return self.name == "tensorflow"

    def evaluate(self, expression: str) -> Any:
        """`expression` may use `tf`."""
        if self.python is None:
            raise BuildError(
                f"tf_fusedopt compiles against TensorFlow. Install '{self.requirement}' first, or "
                "leave out --no-build-isolation."
            )
        return _evaluate(self.python, "tensorflow as tf", expression)


def chosen_version() -> str | None:
    """A version to build for, whichever is installed."""
    chosen = os.environ.get("TF_FUSEDOPT_TENSORFLOW", "").strip()
    if chosen and _minor(chosen) not in SUPPORTED:
        raise BuildError(
            f"TF_FUSEDOPT_TENSORFLOW is {chosen!r}. Choose from {', '.join(SUPPORTED)}."
        )
    return _minor(chosen) or None


def find_target() -> Target:
    """Raises for a TensorFlow, a Keras or a NumPy that pip would have to replace."""
    chosen = chosen_version()
    for python in (_OWN_PYTHON, _OUTER_PYTHON):
        tensorflow, versions = _installed_for(python)
        if tensorflow and chosen in (None, _minor(tensorflow.version)):
            if not chosen:
                _require_supported(tensorflow, versions)
            return Target(tensorflow.name, _minor(tensorflow.version), python)
    return Target("tensorflow", chosen or SUPPORTED[-1], None)


def comes_with_the_install() -> bool:
    """Whether the user has no TensorFlow yet, and gets it as our dependency."""
    return not chosen_version() and _installed_for(_OUTER_PYTHON)[0] is None


def _installed_for(python: tuple[str, ...]) -> tuple[metadata.Distribution | None, dict[str, str]]:
    """TensorFlow, under any of its distributions' names, and each distribution's version."""
    installed = list(metadata.distributions(path=_evaluate(python, "sys", "sys.path")))
    tensorflows = (
        package
        for package in installed
        if (package.read_text("top_level.txt") or "").split() == ["tensorflow"]
    )
    # Of two with one name, Python imports the first.
    versions = {package.name: package.version for package in reversed(installed)}
    return next(tensorflows, None), versions


def _require_supported(tensorflow: metadata.Distribution, versions: dict[str, str]) -> None:
    if _minor(tensorflow.version) not in SUPPORTED:
        raise BuildError(
            f"tf_fusedopt supports TensorFlow {SUPPORTED[0]} to {SUPPORTED[-1]}, but "
            f"{tensorflow.name} {tensorflow.version} is installed. Nothing was changed. Install "
            f"one of those first, such as with: pip install 'tensorflow=={SUPPORTED[-1]}.*'"
        )
    if (keras := versions.get("keras")) and not (3, 12) <= _numbers(keras) < (4, 0):
        raise BuildError(
            f"tf_fusedopt needs Keras 3.12 or a later 3.x, but {keras} is installed. "
            f"Nothing was changed. First run: pip install '{KERAS_REQUIREMENT}'"
        )
    if (numpy := versions.get("numpy")) and _numbers(numpy) >= (2, 6):
        raise BuildError(
            f"TensorFlow cannot be imported with NumPy {numpy}, which is installed. "
            f"Nothing was changed. First run: pip install '{NUMPY_REQUIREMENT}'"
        )


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, _minor(version).split(".")))


def _minor(version: str) -> str:
    found = re.match(r"\d+\.\d+", version)
    return found[0] if found else version


def _evaluate(python: tuple[str, ...], module: str, expression: str) -> Any:
    code = f"import json, {module}; print(json.dumps({expression}))"
    done = subprocess.run([*python, "-c", code], cwd=SOURCE_ROOT, capture_output=True, text=True)
    if done.returncode != 0:
        raise BuildError(f"`import {module}` failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])
