"""Which backend `install-horovod` asks for. The other tests run on what it really builds."""

import shutil
import sys
from importlib import metadata
from pathlib import Path

import pytest
import tensorflow as tf

from tf_fusedopt.__main__ import main
from tf_fusedopt._commands import install_horovod as installer


def make_program(path, version):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{version}'")
    path.chmod(0o755)
    return path


@pytest.fixture
def install(monkeypatch, tmp_path, capsys):
    """Gives the status, the settings of each build, and the output, on a made-up machine."""

    def install(*arguments, gpus=1, nvcc="12.8", nccl_builds=True):
        builds = []

        def build(settings, folder):
            builds.append(settings)
            if "HOROVOD_GPU_OPERATIONS" in settings and not nccl_builds:
                raise installer.InstallError("`pip wheel` failed.")

        if nvcc:
            make_program(tmp_path / "bin/nvcc", f"release {nvcc}, V{nvcc}")
        (tmp_path / "nvidia_nccl_cu12-2.27.dist-info").mkdir()
        monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
        monkeypatch.setenv("HOROVOD_CUDA_HOME", str(tmp_path))
        monkeypatch.setenv("TF_FUSEDOPT_CACHE", str(tmp_path))
        monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: ["GPU"] * gpus)
        monkeypatch.setattr(installer, "_build", build)
        monkeypatch.setattr(installer, "_pip", lambda *_: None)
        return main(["install-horovod", *arguments]), builds, capsys.readouterr().out

    return install


def test_gpus_get_nccl_from_its_wheel(install, tmp_path):
    status, (settings,), output = install()
    assert (status, settings["HOROVOD_GPU_OPERATIONS"]) == (0, "NCCL")
    assert settings["HOROVOD_NCCL_HOME"] == str(tmp_path / "nvidia/nccl")
    assert "(nccl)" in output


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        ({"nvcc": None}, "There is no nvcc"),
        ({"nvcc": "13.0"}, "is not of CUDA 12"),
        ({"nccl_builds": False}, "`pip wheel` failed"),
    ],
)
def test_gpus_without_nccl_get_gloo_and_the_cause(install, machine, cause):
    status, builds, output = install(**machine)
    assert status == 0
    assert "HOROVOD_GPU_OPERATIONS" not in builds[-1]
    assert "is without NCCL" in output
    assert cause in output


def test_no_gpus_get_gloo(install):
    _, (settings,), output = install(gpus=0)
    assert "HOROVOD_GPU_OPERATIONS" not in settings
    assert "NCCL" not in output


def test_a_chosen_backend_is_never_replaced(install):
    status, builds, _ = install("--backend", "nccl", nccl_builds=False)
    assert (status, len(builds)) == ("`pip wheel` failed.", 1)


def test_tensorflow_uses_the_cuda_that_the_installer_asks_for():
    assert f"nvidia-nccl-cu{installer._CUDA_MAJOR}" in " ".join(metadata.requires("tensorflow"))


def test_horovod_asks_the_chosen_toolkit_for_its_architectures(tmp_path, monkeypatch):
    for name in ("nvcc", "cmake", "patch"):
        make_program(tmp_path / "13/bin" / name, "release 13.0")
    chosen = make_program(tmp_path / "12/bin/nvcc", "release 12.9")
    monkeypatch.setenv("PATH", str(tmp_path / "13/bin"))
    monkeypatch.setenv("HOROVOD_CUDA_HOME", str(tmp_path / "12"))
    (target := tmp_path / "12/targets/x86_64-linux").mkdir(parents=True)
    found = []

    def pip(*arguments, **environment):
        assert str(target) in environment["CMAKE_PREFIX_PATH"].split(":")
        found.extend(shutil.which(name, path=environment["PATH"]) for name in ("nvcc", "cmake"))
        Path(arguments[arguments.index("--wheel-dir") + 1], "horovod.whl").touch()

    monkeypatch.setattr(installer, "_pip", pip)
    monkeypatch.setattr(installer, "_patched_source", lambda scratch: scratch)
    installer._build(installer.BACKENDS["nccl"], tmp_path / "cache")
    assert found == [str(chosen), str(tmp_path / "13/bin/cmake")]


@pytest.mark.parametrize(
    ("program", "rebuilt"),
    [("nvcc", ["nccl"]), ("mpiexec", ["mpi", "nccl"]), ("mpicxx", ["mpi", "nccl"])],
)
def test_a_cached_wheel_serves_only_the_tools_that_built_it(
    program, rebuilt, tmp_path, monkeypatch
):
    def changed_by(version):
        before = {name: installer._fingerprint(each) for name, each in installer.BACKENDS.items()}
        make_program(tmp_path / program, version)
        return [
            name
            for name, settings in installer.BACKENDS.items()
            if installer._fingerprint(settings) != before[name]
        ]

    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("HOROVOD_CUDA_HOME", "MPI_HOME"):
        monkeypatch.delenv(name, raising=False)
    assert [changed_by(version) for version in "112"] == [rebuilt, [], rebuilt]
