"""Which backend `install-horovod` asks for. The other tests run on what it really builds."""

import sys
from importlib import metadata

import pytest
import tensorflow as tf

from tf_fusedopt.__main__ import main
from tf_fusedopt._commands import install_horovod as installer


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
            (tmp_path / "bin").mkdir()
            (tmp_path / "bin/nvcc").write_text(f"#!/bin/sh\necho 'release {nvcc}, V{nvcc}'")
            (tmp_path / "bin/nvcc").chmod(0o755)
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
