"""The build backend: setuptools, which also asks the installer for nvcc if the machine has none."""

from __future__ import annotations

from typing import Any

from setuptools.build_meta import *  # noqa: F403

from custom_ops.builder.compiler import BuildError
from custom_ops.builder.cuda import build_requirements


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    try:
        return build_requirements()
    except BuildError as error:
        raise SystemExit(str(error)) from None  # pip then shows it without a traceback.


get_requires_for_build_editable = get_requires_for_build_wheel
