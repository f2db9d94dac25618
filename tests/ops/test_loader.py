"""The kernels know no TensorFlow, and the loader gives each TensorFlow its own glue."""

import re
import shutil
import subprocess
import sys
import tomllib

import pytest
import tensorflow as tf

from custom_ops.builder.compiler import BuildError
from custom_ops.builder.headers import DEFINES, RELEASES, chosen_releases
from custom_ops.builder.library import KERNELS
from tests.helpers import ROOT, run_code
from tf_fusedopt._backends import library


def test_the_kernels_load_without_tensorflow():
    code = "import ctypes, sys; ctypes.CDLL(sys.argv[1]); print(open('/proc/self/maps').read())"
    command = [sys.executable, "-c", code, library.load().path.with_name(KERNELS)]
    mapped = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert KERNELS in mapped
    assert "libtensorflow" not in mapped


def test_the_glue_is_compiled_as_tensorflow_asks():
    asked = {flag for flag in tf.sysconfig.get_compile_flags() if not flag.startswith("-I")}
    assert asked == {*DEFINES, "--std=c++17"}


def test_the_package_requires_just_the_tensorflows_that_get_glue():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    first, end = re.fullmatch(
        r"tensorflow>=2\.(\d+),<2\.(\d+)", project["dependencies"][0]
    ).groups()
    assert list(RELEASES) == [f"2.{minor}" for minor in range(int(first), int(end))]
    assert project["optional-dependencies"]["cuda"] == [f"tensorflow[and-cuda]>=2.{first},<2.{end}"]


@pytest.mark.parametrize(
    ("setting", "minors"), [("", RELEASES), ("2.21", ["2.21"]), ("2.22, 2.20", ["2.20", "2.22"])]
)
def test_a_build_can_be_narrowed_to_some_tensorflows(monkeypatch, setting, minors):
    monkeypatch.setenv("TF_FUSEDOPT_TENSORFLOW", setting)
    assert chosen_releases() == [RELEASES[minor] for minor in minors]


def test_a_build_for_another_tensorflow_is_refused(monkeypatch):
    monkeypatch.setenv("TF_FUSEDOPT_TENSORFLOW", "2.20 2.19")
    with pytest.raises(BuildError, match=r"has '2.19'. Choose from 2.20, 2.21, 2.22"):
        chosen_releases()


def test_the_minor_version_chooses_the_glue(tmp_path):
    with pytest.raises(library.LibraryError, match=r"is not in .*--force-reinstall"):
        library.find_glue(tmp_path, "2.21.0")
    for minor in RELEASES:
        (tmp_path / f"_fusedopt_tf{minor}.so").touch()
    assert library.find_glue(tmp_path, "2.21.3rc1").name == "_fusedopt_tf2.21.so"
    advice = r"2.20, 2.21, 2.22, but 2.23.0 is running. Run `pip install 'tensorflow==2.22.\*'`"
    with pytest.raises(library.LibraryError, match=advice):
        library.find_glue(tmp_path, "2.23.0")


@pytest.mark.long
def test_glue_for_another_tensorflow_is_never_loaded(tmp_path):
    shutil.copy(library.load().path, tmp_path / "_fusedopt_tf2.1.so")
    shutil.copy(library.load().path.with_name(KERNELS), tmp_path)
    code = """
        import pytest, tensorflow as tf, tf_fusedopt as fo
        weight, optimizer = tf.Variable(1.0), fo.FusedSGD(0.5)
        with pytest.warns(RuntimeWarning, match="built for TensorFlow 2.1, .*pip install"):
            optimizer.apply([1.0], [weight])
        assert float(weight) == 0.5
        assert "_fusedopt_tf" not in open("/proc/self/maps").read()
        with pytest.raises(RuntimeError, match="built for TensorFlow 2.1, "):
            fo.FusedSGD(implementation="native").build([weight])
        optimizer.summary()
    """
    output = run_code(code, TF_FUSEDOPT_LIBRARY_FOLDER=str(tmp_path))
    assert "portable (library not loaded)" in output
