"""What the user is told of a GPU that cannot be used. The GPUs and their driver are made up."""

import dataclasses
import re
import subprocess
import warnings

import pytest
import tensorflow as tf

import tf_fusedopt as fo
from custom_ops.builder.compiler import host_compiler
from tf_fusedopt._backends import gpu_support, library, portable, selection, self_check
from tf_fusedopt._commands import check

CUDA_13 = "CUDA 13.0 for sm_75 sm_80 sm_90 sm_100 sm_110 sm_120 compute_75"
AND_CUDA = f"pip install 'tensorflow[and-cuda]=={tf.__version__}'"
_DRIVER = """
#include <cstdlib>
extern "C" int cuInit(unsigned) { return std::atoi(std::getenv("MADE_UP_STATUS")); }
extern "C" int cuDriverGetVersion(int* version) {
  *version = std::atoi(std::getenv("MADE_UP_DRIVER"));
  return 0;
}
"""


@pytest.fixture(scope="module")
def driver_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "driver.so"
    command = [*host_compiler(), "-shared", "-fPIC", "-xc++", "-", "-o", path]
    subprocess.run(command, input=_DRIVER, text=True, check=True)
    return str(path)


@pytest.fixture
def machine(monkeypatch, driver_library):
    """Gives a function that makes up GPUs. `driver` is as cuDriverGetVersion gives it."""

    def machine(*architectures, driver=13000, status=0, visible=None, split=None):
        gpus = [
            tf.config.PhysicalDevice(f"/physical_device:GPU:{index}", "GPU")
            for index in range(len(architectures))
        ]
        shown = [gpus[index] for index in visible] if visible is not None else gpus

        def details(gpu):
            return {"compute_capability": divmod(architectures[gpus.index(gpu)], 10)}

        def parts(gpu):
            return (
                [tf.config.LogicalDeviceConfiguration()] * 2 if gpus.index(gpu) == split else None
            )

        monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind=None: gpus)
        monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: shown)
        monkeypatch.setattr(tf.config, "get_logical_device_configuration", parts)
        monkeypatch.setattr(tf.config.experimental, "get_device_details", details)
        monkeypatch.setattr(gpu_support, "_DRIVER_LIBRARY", driver_library)
        monkeypatch.setenv("MADE_UP_DRIVER", str(driver))
        monkeypatch.setenv("MADE_UP_STATUS", str(status))

    selection._warn_if_tensorflow_misses_a_gpu.cache_clear()
    yield machine
    selection._warn_once.cache_clear()


@pytest.mark.parametrize(
    ("build", "architecture", "driver"),
    [
        (CUDA_13, 75, 13000),
        (CUDA_13, 89, 13010),
        (CUDA_13, 130, 13000),
        ("CUDA 13.2 for sm_90 compute_75", 90, 13000),
        ("CUDA 13.0 for sm_90 compute_75", 75, 13000),
        ("CUDA 13.0 for compute_75", 130, 13000),
        ("CUDA 12.9 for sm_70 compute_70", 70, 12010),
        ("CUDA 12.9 for sm_70 compute_70", 90, 13000),
        ("CUDA 12.0 for sm_80 compute_70", 86, 12000),
    ],
)
def test_a_gpu_that_is_served(machine, build, architecture, driver):
    machine(architecture, driver=driver)
    assert gpu_support.diagnose("GPU:0", build) is None


@pytest.mark.parametrize(
    ("build", "architecture", "driver", "cause"),
    [
        (None, 90, 13000, "built without CUDA"),
        (CUDA_13, 80, 12040, "needs driver 580 .* only CUDA 12.4"),
        ("CUDA 12.9 for sm_80 compute_70", 80, 12000, "needs driver 530"),
        (CUDA_13, 70, 13000, "neither machine code nor PTX .* sm_70"),
        ("CUDA 12.9 for sm_80 compute_70", 90, 12040, "only PTX .* only CUDA 12.4"),
        ("CUDA 12.9 for sm_86 compute_70", 80, 12040, "only PTX .* only CUDA 12.4"),
    ],
)
def test_the_cause_and_the_command_are_named(machine, build, architecture, driver, cause):
    machine(architecture, driver=driver)
    assert re.search(f"{cause}.*`pip install ", gpu_support.diagnose("GPU:0", build).message)


@pytest.mark.parametrize("build", [None, CUDA_13])
def test_no_command_is_offered_for_a_gpu_that_no_build_serves(machine, build):
    machine(61)
    message = gpu_support.diagnose("GPU:0", build).message
    assert "need sm_70 or later, but this GPU is sm_61" in message
    assert "pip" not in message


def test_a_device_is_traced_to_its_gpu_past_hidden_and_split_ones(machine):
    machine(60, 61, 62, visible=[2, 1], split=1)
    found = [gpu_support.diagnose(f"GPU:{index}", CUDA_13) for index in range(4)]
    named = [each and re.search(r"is (sm_\d+)", each.message)[1] for each in found]
    assert named == ["sm_61", "sm_61", "sm_62", None]


@pytest.fixture
def two_gpus_with_an_old_driver(machine, monkeypatch):
    machine(80, 80, driver=12020)
    built = dataclasses.replace(library.load(), cuda_build=CUDA_13)
    monkeypatch.setattr(library, "load", lambda: built)
    for name in ("quick_check", "compare"):
        monkeypatch.setattr(self_check, name, lambda *_: pytest.fail("a kernel was launched"))
    selection._obstacle_on.cache_clear()
    yield
    selection._obstacle_on.cache_clear()


def test_all_gpus_take_the_portable_path_with_one_warning(two_gpus_with_an_old_driver):
    with pytest.warns(RuntimeWarning, match="needs driver 580.*pip install") as caught:
        choices = [selection.choose("auto", "a", tf.float32, f"GPU:{index}") for index in (0, 1)]
    assert len(caught) == 1
    assert [choice.implementation for choice in choices] == [portable] * 2
    assert choices[0].description == "portable (driver too old)"
    with pytest.raises(RuntimeError, match="needs driver 580"):
        selection.choose("native", "a", tf.float32, "GPU:0")


def test_the_check_command_says_the_same(two_gpus_with_an_old_driver, monkeypatch, capsys):
    devices = [tf.config.LogicalDevice("/device:GPU:0", "GPU")]
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda: devices)
    check.check()
    message = gpu_support.diagnose("GPU:0", CUDA_13).message
    assert f"/device:GPU:0 takes the portable path. {message}" in capsys.readouterr().out


def warnings_of_training():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            fo.FusedSGD().apply([tf.ones(2)] * 2, [tf.Variable(tf.ones(2)) for _ in range(2)])
    return [str(warning.message) for warning in caught if warning.category is RuntimeWarning]


@pytest.mark.parametrize(
    ("has_cuda", "driver", "advice"),
    [
        (True, 12040, f"CUDA libraries. Run `{AND_CUDA}`"),
        (False, 12040, f"Run `pip uninstall -y tensorflow-cpu tensorflow && {AND_CUDA}`"),
        (True, 11080, "Install NVIDIA's driver 525 or later"),
    ],
)
def test_a_gpu_that_tensorflow_misses_is_reported_once(
    machine, monkeypatch, has_cuda, driver, advice
):
    machine(driver=driver)
    monkeypatch.setattr(tf.test, "is_built_with_cuda", lambda: has_cuda)
    (message,) = warnings_of_training()
    assert advice in message


def test_a_rule_without_a_kernel_reports_it_too(machine):
    machine()
    with pytest.warns(RuntimeWarning, match="TensorFlow runs on the CPU"):
        selection.without_kernel("auto", "a rule", "CPU:0")


def test_a_gpu_that_is_hidden_from_the_driver_is_not_reported(machine):
    machine(status=100)  # CUDA_ERROR_NO_DEVICE, which CUDA_VISIBLE_DEVICES=-1 gives.
    assert warnings_of_training() == []


def test_a_gpu_that_is_hidden_in_tensorflow_is_not_reported(machine):
    machine(80, visible=[])
    assert warnings_of_training() == []


def test_a_machine_without_a_driver_has_nothing_to_report(machine, monkeypatch, tmp_path):
    machine()
    monkeypatch.setattr(gpu_support, "_DRIVER_LIBRARY", str(tmp_path / "absent.so"))
    assert warnings_of_training() == []


def test_the_check_command_reports_a_missed_gpu_once(machine, monkeypatch, capsys):
    machine()
    monkeypatch.setattr(tf.config, "list_logical_devices", list)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert check.check()
    assert capsys.readouterr().out.count(AND_CUDA) == 1
