"""An installed copy works away from the checkout."""

import shutil
import subprocess
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
import setuptools

from tests.helpers import ROOT, finish, run_code, start_python
from tf_fusedopt._backends import library

pytestmark = pytest.mark.long

BUILD_SYSTEM = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]
BACKEND = f"import {BUILD_SYSTEM['build-backend']} as backend"
TRAIN = """
import sys, tensorflow as tf, tf_fusedopt as fo
assert "site" in fo.__file__, fo.__file__
weight, optimizer = tf.Variable(1.0), fo.FusedSGD(0.5)
optimizer.apply([1.0], [weight])
assert float(weight) == 0.5
optimizer.summary()
"""


def copy_of_the_sources(folder):
    ignored = shutil.ignore_patterns(
        ".git", ".venv*", ".*_cache", "build", "*.egg-info", "*.so", "tests"
    )
    return shutil.copytree(ROOT, folder, ignore=ignored)


def git_url_of_a_copy(folder):
    repository = copy_of_the_sources(folder)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
        subprocess.run(["git", *command], cwd=repository, check=True, capture_output=True)
    return f"git+{repository.as_uri()}"


def test_it_trains_natively_from_any_folder(tmp_path):
    site, clone = tmp_path / "site", copy_of_the_sources(tmp_path / "clone")
    install = ["-m", "pip", "install", "--no-deps", "--target", site, "."]
    finish(start_python(*install, cwd=clone, PYTHONPATH=""), seconds=1200)
    assert "native" in run_code(TRAIN, cwd=tmp_path, PYTHONPATH=str(site))
    installed = sorted(path.name.split("-")[0] for path in site.iterdir())
    assert installed == ["tf_fusedopt", "tf_fusedopt"]


def test_a_library_for_another_tensorflow_is_never_loaded(tmp_path):
    moved = tmp_path / "site"
    shutil.copytree(
        ROOT / "tf_fusedopt", moved / "tf_fusedopt", ignore=shutil.ignore_patterns("*.so")
    )
    shutil.copy(library.load().path, moved / "tf_fusedopt/_fusedopt_tf2.1.so")
    code = f"""
import warnings, pytest
with pytest.warns(RuntimeWarning, match="built for TensorFlow 2.1, .*pip install"):
    exec({TRAIN!r})
assert "_fusedopt_tf" not in open("/proc/self/maps").read()
with pytest.raises(RuntimeError, match="built for TensorFlow 2.1, .*--force-reinstall"):
    fo.FusedSGD(implementation="native").build([weight])
"""
    assert "portable (library not loaded)" in run_code(code, cwd=tmp_path, PYTHONPATH=str(moved))


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    sources = copy_of_the_sources(folder / "sources")
    run_code(f"{BACKEND}; backend.build_sdist('..')", cwd=sources, PYTHONPATH="")
    shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder / "unpacked")
    (unpacked,) = (folder / "unpacked").iterdir()
    assert (unpacked / "tf_fusedopt/_commands/horovod.patch").is_file()
    return unpacked


@pytest.fixture
def ask(sdist, tmp_path):
    """What the build asks pip for, and what the package requires, among made-up distributions.

    They lie where pip's isolation hides them: in an environment that PYTHONPATH switches off.
    """
    venv.create(tmp_path / "env")
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.path.remove({str(packages)!r})")
    ours = Path(setuptools.__file__).parents[1]
    for part in (*ours.glob("setuptools*"), ours / "_distutils_hack"):
        (tmp_path / part.name).symlink_to(part)
    output = tmp_path / "output"
    output.mkdir()

    def ask(*installed, gpu=None, **settings):
        for name, version in map(str.split, installed):
            record = packages / f"{name.replace('-', '_')}-{version}.dist-info"
            record.mkdir()
            (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
            (record / "top_level.txt").write_text(
                name if name in ("keras", "numpy") else "tensorflow\n"
            )
        if gpu:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{gpu}'")
            (tmp_path / "nvidia-smi").chmod(0o755)
        code = (
            f"{BACKEND}; print(*backend.get_requires_for_build_wheel()); "
            f"backend.prepare_metadata_for_build_wheel({str(output)!r})"
        )
        done = subprocess.run(
            [tmp_path / "env/bin/python", "-c", code],
            cwd=sdist,
            env={"PATH": str(tmp_path), "PYTHONPATH": str(tmp_path), **settings},
            capture_output=True,
            text=True,
        )
        if done.returncode != 0:
            raise RuntimeError(done.stderr)
        (record,) = output.glob("*.dist-info")
        return done.stdout.splitlines()[0].split(), metadata.Distribution.at(record)

    return ask


@pytest.mark.parametrize("minor", ["2.20", "2.21", "2.22"])
def test_an_installed_tensorflow_stays_and_nvcc_is_fetched(ask, minor):
    fetched, package = ask(
        f"tensorflow {minor}.0rc1", "keras 3.13.2", "numpy 2.5.5", gpu="7.5, 580.82"
    )
    assert all(name.startswith("nvidia-") for name in fetched)
    assert "nvidia-cuda-nvcc==13.0.88" in fetched
    assert package.requires == [f"tensorflow=={minor}.*", "keras<4,>=3.12", "numpy<2.6", "rich"]


def test_a_tensorflow_for_cpus_stays_and_nothing_is_fetched(ask):
    fetched, package = ask("tensorflow-cpu 2.21.0")
    assert (fetched, package.requires[0]) == ([], "tensorflow-cpu==2.21.*")


@pytest.mark.parametrize("gpu", [None, "9.0, 580.82"])
def test_with_no_tensorflow_the_newest_comes_along(ask, gpu):
    fetched, package = ask(gpu=gpu)
    assert fetched[0] == package.requires[0] == "tensorflow==2.22.*"
    assert "numpy<2.6" in fetched
    assert ("tensorflow[and-cuda]" in package.requires) == bool(gpu)


def test_a_wheel_for_a_chosen_tensorflow_says_so_in_its_version(ask):
    fetched, package = ask("tensorflow 2.19.0", TF_FUSEDOPT_TENSORFLOW="2.20.0")
    assert fetched[0] == package.requires[0] == "tensorflow==2.20.*"
    assert package.version.endswith("+tf2.20")


@pytest.mark.parametrize(
    ("installed", "message"),
    [
        (["tensorflow 2.19.1"], "supports TensorFlow 2.20 to 2.22, but tensorflow 2.19.1"),
        (["tf-nightly 2.23.0.dev1"], "but tf-nightly 2.23.0.dev1 is installed"),
        (["tensorflow 2.20.0", "keras 3.9.2"], "needs Keras 3.12 .* but 3.9.2"),
        (["tensorflow 2.22.1", "numpy 2.6.0"], "with NumPy 2.6.0.* pip install 'numpy<2.6'"),
    ],
)
def test_a_version_that_is_not_supported_is_named_before_any_compiling(ask, installed, message):
    with pytest.raises(RuntimeError, match=message) as caught:
        ask(*installed)
    assert "Traceback" not in str(caught.value)
