"""Compiles the custom ops against the user's TensorFlow."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.config.expand import read_attr

# pip's build hooks leave the project's folder off the path.
sys.path.insert(0, str(Path(__file__).resolve().parent))

from custom_ops.builder import target
from custom_ops.builder.gpus import present_gpus
from custom_ops.builder.library import build_library

tensorflow = target.find_target()


class BuildOps(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split(".")).with_name(tensorflow.library_name))

    def build_extension(self, ext: Extension) -> None:
        build_library(tensorflow, Path(self.get_ext_fullpath(ext.name)))


class WheelForAnyPython(bdist_wheel):
    """The library links to TensorFlow, and not to Python."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


requirements = [tensorflow.requirement, target.KERAS_REQUIREMENT, target.NUMPY_REQUIREMENT, "rich"]
if tensorflow.has_cuda and present_gpus() and target.comes_with_the_install():
    requirements.append("tensorflow[and-cuda]")
version, chosen = read_attr("tf_fusedopt._version.__version__"), target.chosen_version()

setup(
    version=f"{version}+tf{chosen}" if chosen else version,
    ext_modules=[Extension("tf_fusedopt._fusedopt", sources=[])],
    cmdclass={"build_ext": BuildOps, "bdist_wheel": WheelForAnyPython},
    install_requires=requirements,
)
