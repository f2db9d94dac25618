"""The build backend: setuptools, which also asks pip for TensorFlow and nvcc if they are absent."""

from __future__ import annotations

from typing import Any

from setuptools.build_meta import *  # noqa: F403

from custom_ops.builder.compiler import BuildError
from custom_ops.builder.cuda import build_requirements
from custom_ops.builder.target import NUMPY_REQUIREMENT, find_target


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    try:
        target = find_target()
        tensorflow = [] if target.python else [target.requirement, NUMPY_REQUIREMENT]
        return [*tensorflow, *build_requirements(target.has_cuda)]
    except BuildError as error:
        raise SystemExit(str(error)) from None  # pip then shows it without a traceback.


get_requires_for_build_editable = get_requires_for_build_wheel
