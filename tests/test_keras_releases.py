"""test_compat.py, on each release of Keras that the package allows."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from custom_ops.builder.compiler import cache_folder
from tests.helpers import finish, run_code, start_python
from tf_fusedopt._compat.names import TESTED_KERAS

LAST_PATCHES = {"3.12": 4, "3.13": 2, "3.14": 1, "3.15": 1, "3.16": 0}
RELEASES = [f"{minor}.{patch}" for minor, last in LAST_PATCHES.items() for patch in range(last + 1)]
RUN = """
import sys
import keras, pytest
assert keras.__version__ == "{release}", keras.__file__
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "tests/test_compat.py"]))
"""


def folder_with(release):
    folder = cache_folder() / f"keras-{release}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            partial = Path(scratch, "site")
            options = "--no-deps", "--no-compile", "--target", partial
            finish(start_python("-m", "pip", "install", *options, f"keras=={release}"))
            shutil.move(partial, folder)
    return folder


def test_the_advice_names_these_releases():
    first, *_, last = LAST_PATCHES
    assert f"keras>={first},<3.{int(last.partition('.')[2]) + 1}" == TESTED_KERAS


@pytest.mark.long
@pytest.mark.parametrize("release", RELEASES)
def test_the_private_names_hold_and_a_model_resumes(release):
    path = f"{folder_with(release)}{os.pathsep}{os.environ['PYTHONPATH']}"
    assert " passed" in run_code(RUN.format(release=release), PYTHONPATH=path)
