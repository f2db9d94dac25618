"""How the build finds nvcc and chooses architectures, against scripts for nvcc and nvidia-smi."""

import os
import re
import shutil
import sys

import pytest

from custom_ops.builder.compiler import (
    SOURCE_ROOT,
    BuildError,
    Unit,
    compile_units,
    host_compiler,
    run,
)
from custom_ops.builder.cuda import (
    UnusableToolkitError,
    build_requirements,
    find_toolkit,
    require_toolkit,
)
from tests.cuda.tools import lacking

_NVCC = """#!/bin/sh
case "$*" in
  *--version*) echo "Cuda compilation tools, release {release}, V{release}.1";;
  *--list-gpu-code*) for code in {codes}; do echo sm_$code; done;;
  *--dryrun*) echo '#$ TOP={home}';;
  *-ptx*) [ -z "{complaint}" ] || {{ echo "{complaint}"; exit 1; }};;
esac
"""
_DRIVER_LIBRARY = """
#include <cstdlib>
extern "C" int cuInit(unsigned) { return std::atoi(std::getenv("DRIVER_STATUS")); }
extern "C" int cuDriverGetVersion(int* version) {
  *version = std::atoi(std::getenv("DRIVER_VERSION"));
  return 0;
}
"""
# As glibc's, where it has C23's functions. Every toolkit's own declaration has another type.
_LATER_MATH_H = """
#include_next <math.h>
#ifdef _GNU_SOURCE
extern "C" void rsqrt(double);
#endif
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Hides every nvcc, and gives a function that makes a toolkit and returns its folder."""
    monkeypatch.setenv("CXX", shutil.which(host_compiler()[0]))
    monkeypatch.setenv("PATH", str(tmp_path / "cuda/bin"))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    for name in ("CUDA_HOME", "TF_FUSEDOPT_CUDA", "TF_FUSEDOPT_CUDA_ARCHS"):
        monkeypatch.delenv(name, raising=False)

    def install(release="12.5", codes="50 70 75 80 86 89 90", folder="cuda", complaint=""):
        home = tmp_path / folder
        for name in ("bin", "lib64"):
            (home / name).mkdir(parents=True)
        (home / "lib64/libcudart_static.a").touch()
        script = _NVCC.format(release=release, codes=codes, home=home, complaint=complaint)
        (home / "bin/nvcc").write_text(script)
        (home / "bin/nvcc").chmod(0o755)
        return home

    return install


@pytest.fixture
def install_wheel(install, tmp_path):
    def install_wheel():
        record = tmp_path / "site/nvidia_cuda_nvcc-13.0.88.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text("Name: nvidia-cuda-nvcc\n")
        return install("13.0", "75 80 90", "site/nvidia/cu13")

    return install_wheel


@pytest.fixture(scope="module")
def driver_library(tmp_path_factory):
    """The folder of a libcuda that answers as the environment says."""
    folder = tmp_path_factory.mktemp("driver")
    (folder / "cuda.cc").write_text(_DRIVER_LIBRARY)
    run([*host_compiler(), "-shared", "-fPIC", f"{folder}/cuda.cc", f"-o{folder}/libcuda.so.1"])
    return folder


@pytest.fixture
def plug_in(driver_library, install, tmp_path, monkeypatch):
    """Gives a function that makes up GPUs, each as nvidia-smi lists it."""

    def plug_in(*gpus, status=0, library_version=12000, library_status=0):
        monkeypatch.setenv("LD_LIBRARY_PATH", str(driver_library), prepend=":")
        monkeypatch.setenv("DRIVER_VERSION", str(library_version))
        monkeypatch.setenv("DRIVER_STATUS", str(library_status))
        script = tmp_path / "driver/nvidia-smi"
        script.parent.mkdir()
        lines = "".join(f"echo '{line}'\n" for line in ("compute_cap, driver_version", *gpus))
        script.write_text(f"#!/bin/sh\n{lines}exit {status}\n")
        script.chmod(0o755)
        monkeypatch.setenv("PATH", str(script.parent), prepend=":")

    return plug_in


def test_with_no_gpu_the_default_is_a_few_generations_and_ptx_for_all(install, capsys):
    home = install("12.9", "50 70 75 80 86 89 90 100 120")
    toolkit = find_toolkit()
    assert [flag for flag in toolkit.units()[0].command if flag.startswith("-gencode")] == [
        "-gencode=arch=compute_70,code=[sm_70,sm_75,sm_80,sm_90,compute_70]"
    ]
    assert "-U_GNU_SOURCE" not in toolkit.units()[0].command
    assert toolkit.link_flags()[0] == str(home / "lib64/libcudart_static.a")
    assert "CUDA 12.9 for sm_70, sm_75, sm_80, sm_90, compute_70" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("gpus", "status", "architectures"),
    [
        (["7.5, 550.54.15"], 0, (75,)),
        (["8.9, 580.65", "8.6, 580.65", "8.9, 580.65", "6.1, 580.65"], 0, (86, 89)),
        (["12.0, 580.65"], 0, ()),
        (["[N/A], [N/A]"], 0, (70, 75, 80, 90)),
        (["NVIDIA-SMI has failed"], 9, (70, 75, 80, 90)),
    ],
)
def test_the_gpus_that_are_present_are_built_for(install, plug_in, gpus, status, architectures):
    install()
    plug_in(*gpus, status=status)
    assert find_toolkit().architectures == architectures


def test_an_nvidia_smi_that_cannot_run_means_no_gpu(install):
    (install() / "bin/nvidia-smi").touch(0o755)
    assert find_toolkit().architectures == (70, 75, 80, 90)


@pytest.mark.parametrize(
    ("gpu", "release"),
    [("8.0, 580.1", "13.0"), ("8.0, 575.1", "12.5"), ("7.0, 580.1", "12.5"), ("8.0, 525.1", None)],
)
def test_a_toolkit_that_is_too_new_for_a_gpu_is_passed_over(
    install, plug_in, monkeypatch, gpu, release
):
    install()
    monkeypatch.setenv("CUDA_HOME", str(install("13.0", "75 80 90", "other")))
    plug_in(gpu)
    assert build_requirements() == ([] if release else ["py-rattler"])
    if release:
        assert find_toolkit().release == release


# A GPU that is not for data centers refuses such a library, with error 804.
@pytest.mark.parametrize(("status", "release"), [(0, "13.0"), (804, "12.5")])
def test_a_forward_compatible_driver_gets_its_toolkit(
    install, plug_in, monkeypatch, status, release
):
    install()
    monkeypatch.setenv("CUDA_HOME", str(install("13.0", "75 80 90", "other")))
    plug_in("8.0, 535.1", library_version=13000, library_status=status)
    assert find_toolkit().release == release


def test_with_a_gpu_a_build_never_leaves_out_cuda_unasked(install, plug_in, monkeypatch):
    install(complaint="unsupported GNU version")
    plug_in("8.0, 580.1")
    with pytest.raises(BuildError, match=r"(?s)has a GPU.*unsupported GNU.*TF_FUSEDOPT_CUDA=0"):
        find_toolkit()
    monkeypatch.setenv("TF_FUSEDOPT_CUDA", "0")
    assert find_toolkit() is None


def test_a_real_nvcc_works_beside_a_glibc_that_declares_its_functions(tmp_path, monkeypatch):
    try:
        usual = require_toolkit("75")
    except UnusableToolkitError as error:
        lacking(f"a CUDA toolkit, but {error}")
    (tmp_path / "math.h").write_text(_LATER_MATH_H)
    # Some of the standard library, such as <mutex>, cannot do without glibc's extensions.
    folders = (SOURCE_ROOT / name for name in ("cuda", "rules", "step"))
    sources = "".join(path.read_text() for folder in folders for path in folder.iterdir())
    includes = sorted(set(re.findall(r"#include <.+>\n", sources)))
    (tmp_path / "kernel.cu").write_text("".join(includes) + "__global__ void Kernel() {}")
    monkeypatch.setenv("CPLUS_INCLUDE_PATH", str(tmp_path), prepend=os.pathsep)
    toolkit = require_toolkit("75")
    assert (toolkit.nvcc, "-U_GNU_SOURCE" in toolkit.host_flags) == (usual.nvcc, True)
    unit = toolkit.units()[0]
    run([*unit.command, "-c", f"{tmp_path}/kernel.cu", "-o", f"{tmp_path}/kernel.o"])


def test_cuda_home_comes_before_path_and_all_means_each_generation(install, plug_in, monkeypatch):
    install()
    plug_in("8.6, 535.1")
    monkeypatch.setenv("CUDA_HOME", str(install("13.0", "75 80 90 100 121 120", "other")))
    monkeypatch.setenv("TF_FUSEDOPT_CUDA_ARCHS", "all")
    toolkit = find_toolkit()
    assert (toolkit.release, toolkit.architectures) == ("13.0", (75, 80, 90, 100, 120))


@pytest.mark.parametrize("listed", ["86 90", "9.0;8.6", "sm_90, sm_86, 86"])
def test_architectures_can_be_chosen(install, monkeypatch, listed):
    install()
    monkeypatch.setenv("TF_FUSEDOPT_CUDA_ARCHS", listed)
    assert find_toolkit().architectures == (86, 90)


@pytest.mark.parametrize("word", ["50", "120", "9", "90a", "native"])
def test_an_architecture_too_old_too_new_or_misspelt_is_an_error(install, monkeypatch, word):
    install()
    monkeypatch.setenv("TF_FUSEDOPT_CUDA_ARCHS", f"80 {word}")
    with pytest.raises(BuildError, match=f"has '{word}'.*sm_70, sm_75, sm_80, sm_86, sm_89, sm_90"):
        find_toolkit()


@pytest.mark.parametrize(
    ("release", "reason"), [(None, "nvcc is neither"), ("11.8", "11.8"), ("14.0", "14.0")]
)
def test_with_no_usable_nvcc_cuda_is_left_out_unless_demanded(
    install, monkeypatch, capsys, release, reason
):
    if release:
        install(release)
    assert find_toolkit() is None
    notice = capsys.readouterr().err
    assert "building for CPU only" in notice
    assert reason in notice
    monkeypatch.setenv("TF_FUSEDOPT_CUDA", "1")
    with pytest.raises(BuildError, match=reason):
        find_toolkit()


def test_cuda_can_be_switched_off(install, monkeypatch, capsys):
    install()
    monkeypatch.setenv("TF_FUSEDOPT_CUDA", "0")
    assert find_toolkit() is None
    assert "building for CPU only" in capsys.readouterr().err
    monkeypatch.setenv("TF_FUSEDOPT_CUDA", "no")
    with pytest.raises(BuildError, match="must be 0 or 1"):
        find_toolkit()


def test_sm_70_with_cuda_13_names_the_way_out(install, monkeypatch):
    install("13.0", "75 80 90")
    monkeypatch.setenv("TF_FUSEDOPT_CUDA_ARCHS", "70")
    with pytest.raises(BuildError, match="sm_70 needs CUDA 12"):
        find_toolkit()


@pytest.mark.parametrize(
    "unusable", [None, {"release": "11.8"}, {"complaint": "unsupported GNU version"}]
)
def test_with_no_usable_toolkit_the_wheels_are_asked_for_and_used(install, install_wheel, unusable):
    if unusable:
        install(**unusable)
    pins = dict(each.split("==") for each in build_requirements())
    parts = ["cuda-cccl", "cuda-crt", "cuda-nvcc", "cuda-runtime", "nvvm"]
    assert sorted(pins) == [f"nvidia-{part}" for part in parts]
    assert all(version.startswith("13.0.") for version in pins.values())
    wheel = install_wheel()
    assert find_toolkit().nvcc == str(wheel / "bin/nvcc")


def test_a_toolkit_that_is_here_spares_the_download_and_comes_first(install, install_wheel):
    home = install()
    assert build_requirements() == []
    install_wheel()
    assert find_toolkit().nvcc == str(home / "bin/nvcc")


def test_without_cuda_nothing_is_downloaded(install, monkeypatch):
    monkeypatch.setenv("TF_FUSEDOPT_CUDA", "0")
    assert build_requirements() == []


def test_an_nvcc_that_refuses_the_host_compiler_is_not_used(install, monkeypatch):
    install(complaint="unsupported GNU version")
    assert find_toolkit() is None
    monkeypatch.setenv("TF_FUSEDOPT_CUDA", "1")
    with pytest.raises(BuildError, match="unsupported GNU version"):
        find_toolkit()


def test_objects_are_shared_by_copies_of_a_compiler_but_not_by_releases(tmp_path, monkeypatch):
    monkeypatch.setenv("TF_FUSEDOPT_CACHE", str(tmp_path / "cache"))
    objects = []
    for folder, release in (("a", "13.0"), ("b", "13.0"), ("c", "12.9")):
        nvcc = tmp_path / folder / "nvcc"
        nvcc.parent.mkdir()
        nvcc.write_text(f'#!/bin/sh\necho {release}\n[ "$4" != -o ] || echo {folder} > "$5"\n')
        nvcc.chmod(0o755)
        objects += compile_units([Unit("cuda/run.cu", (str(nvcc),))])
    assert [each.read_text().strip() for each in objects] == ["a", "a", "c"]
