"""Real installs, from the sources and from the release's wheel, leave TensorFlow as it is."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

from custom_ops.builder.headers import RELEASES
from custom_ops.builder.library import KERNELS
from tests.helpers import ROOT
from tf_fusedopt import __version__

pytestmark = pytest.mark.long

TRAIN = """
import sys, tensorflow as tf, tf_fusedopt as fo
assert fo.__file__.startswith(sys.prefix), fo.__file__
weight, optimizer = tf.Variable(1.0), fo.FusedSGD(0.5, implementation="native")
optimizer.apply([1.0], [weight])
tf.function(lambda: optimizer.apply([1.0], [weight]), jit_compile=True)()
print(tf.__version__, float(weight))
"""


def run(*command, status=0, **settings):
    environment = os.environ | {"PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": ""} | settings
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=3600)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout if status == 0 else done.stdout + done.stderr


def copy_of_the_sources(folder):
    ignored = shutil.ignore_patterns(
        ".git", ".venv*", ".*_cache", "build", "dist", "*.egg-info", "*.so", "tests"
    )
    return shutil.copytree(ROOT, folder, ignore=ignored)


def git_url_of_a_copy(folder):
    repository = copy_of_the_sources(folder)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
        subprocess.run(["git", *command], cwd=repository, check=True, capture_output=True)
    return f"git+{repository.as_uri()}"


@pytest.fixture(scope="module")
def uv(tmp_path_factory):
    """It also fills the environments, as it takes TensorFlow from its cache in seconds."""
    folder = tmp_path_factory.mktemp("uv")
    run(sys.executable, "-m", "pip", "install", "--target", folder, "uv")
    return folder / "bin/uv"


class Environment:
    def __init__(self, folder, uv):
        venv.create(folder, symlinks=True)
        self.python = folder / "bin/python"
        self._uv = (uv, "pip")
        self.installers = {
            "pip": (self.python, "-m", "pip", "install"),
            "venv-isolation": (self.python, "-m", "pip", "install", "--use-feature=venv-isolation"),
            "uv": (*self._uv, "install", "--python", self.python),
        }

    def add(self, *requirements):
        run(*self.installers["uv"], "pip", *requirements)

    def packages(self):
        return set(run(*self._uv, "list", "--format=freeze", "--python", self.python).split())

    def assert_installs_nothing_else(self, installer, source, **settings):
        before = self.packages()
        run(*self.installers[installer], source, **settings)
        assert self.packages() ^ before == {f"tf-fusedopt=={__version__}"}

    def assert_trains_natively(self, release):
        assert run(self.python, "-P", "-c", TRAIN).split() == [release, "0.0"]


@pytest.fixture
def environment(tmp_path, uv):
    yield Environment(tmp_path / "env", uv)
    shutil.rmtree(tmp_path / "env")  # It takes gigabytes.


# None has the latest TensorFlow, which an installer would take if it replaced one.
@pytest.mark.parametrize(
    ("installer", "minor"), [("pip", "2.20"), ("venv-isolation", "2.21"), ("uv", "2.20")]
)
def test_an_install_from_git_changes_nothing_else(environment, tmp_path, installer, minor):
    environment.add(f"tensorflow=={RELEASES[minor]}", "numpy<2.6")
    url = git_url_of_a_copy(tmp_path / "repository")
    environment.assert_installs_nothing_else(installer, url, TF_FUSEDOPT_TENSORFLOW=minor)
    environment.assert_trains_natively(RELEASES[minor])


def test_headers_that_cannot_be_fetched_are_named_before_any_compiling(environment, tmp_path):
    environment.add("setuptools>=77")
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "", "TF_FUSEDOPT_CACHE": str(tmp_path)}
    install = (*environment.installers["pip"], "--no-deps", "--no-build-isolation")
    output = run(*install, copy_of_the_sources(tmp_path / "clone"), status=1, **offline)
    assert "The build needs the headers of tensorflow-cpu==2.20.0" in output
    assert "Traceback" not in output
    assert not (tmp_path / "objects").exists()


def test_the_release_has_one_wheel_for_every_tensorflow(environment, tmp_path):
    clone = copy_of_the_sources(tmp_path / "clone")
    run("make", "-C", clone, "wheel", f"PYTHON={sys.executable}")
    (wheel,) = clone.glob("dist/*.whl")
    assert wheel.name == f"tf_fusedopt-{__version__}-py3-none-manylinux_2_27_x86_64.whl"
    with zipfile.ZipFile(wheel) as archive:
        others = {name for name in archive.namelist() if not name.endswith((".py", "/"))}
    libraries = [KERNELS, *(f"_fusedopt_tf{minor}.so" for minor in RELEASES)]
    assert {name for name in others if ".dist-info/" not in name} == {
        f"tf_fusedopt/{name}" for name in (*libraries, "py.typed", "_commands/horovod.patch")
    }

    oldest, *later = RELEASES.values()
    environment.add(f"tensorflow=={oldest}", "numpy<2.6")
    environment.assert_installs_nothing_else("pip", wheel)
    environment.assert_trains_natively(oldest)
    for release in later:  # An upgrade needs nothing of ours.
        environment.add(f"tensorflow=={release}")
        environment.assert_trains_natively(release)
