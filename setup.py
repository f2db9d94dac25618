"""Compiles the native libraries. The build never looks at the environment that it is for."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

# pip's build hooks leave the project's folder off the path.
sys.path.insert(0, str(Path(__file__).resolve().parent))

from custom_ops.builder.compiler import BuildError
from custom_ops.builder.headers import chosen_releases, fetch_headers
from custom_ops.builder.library import build_libraries


class BuildLibraries(build_ext):
    def run(self) -> None:
        folder = Path("." if self.inplace else self.build_lib, "tf_fusedopt")
        # An earlier build may have left glue for other kernels.
        for library in folder.glob("*.so"):
            library.unlink()
        try:
            build_libraries([fetch_headers(release) for release in chosen_releases()], folder)
        except BuildError as error:
            raise SystemExit(str(error)) from None  # pip then shows it without a traceback.


class WheelForAnyPython(bdist_wheel):
    """No library links to Python."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    # It only tells setuptools that there is something to compile.
    ext_modules=[Extension("tf_fusedopt._fusedopt", sources=[])],
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": WheelForAnyPython},
)
