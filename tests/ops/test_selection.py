"""Which path a variable takes, and what the user is told. No GPU is needed to decide about one."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import assert_close, finish, rows, run_code, start_python, stepper
from tf_fusedopt._backends import library, native, portable, selection, self_check

GPU = "/job:localhost/replica:0/task:0/device:GPU:0"


@pytest.fixture(autouse=True)
def _undecided():
    yield
    selection._obstacle_on.cache_clear()
    selection._obstacle_under_xla.cache_clear()
    selection._warn_once.cache_clear()


def pretend_build(monkeypatch, cuda_build):
    built = dataclasses.replace(library.load(), cuda_build=cuda_build)
    monkeypatch.setattr(library, "load", lambda: built)


def assert_falls_back_with_one_warning(device, reason):
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        choices = [selection.choose("auto", name, tf.float32, device) for name in "ab"]
    assert len(caught) == 1
    assert [choice.implementation for choice in choices] == [portable] * 2
    with pytest.raises(RuntimeError, match=f"'a'.*{reason}"):
        selection.choose("native", "a", tf.float32, device)


def test_a_gpu_with_a_build_for_cpu(monkeypatch):
    pretend_build(monkeypatch, None)
    assert_falls_back_with_one_warning(GPU, "built without CUDA")


@pytest.fixture
def checked_on_cpu(monkeypatch):
    pretend_build(monkeypatch, "CUDA 13.0 for compute_75")
    check, asked = self_check.quick_check, []
    monkeypatch.setattr(
        self_check, "quick_check", lambda gpu, xla: asked.append(gpu) or check("CPU:1", xla)
    )
    return asked


def test_a_gpu_is_checked_once_even_inside_a_traced_replica(checked_on_cpu, mirrored):
    choices = []

    def replica():
        with tf.init_scope():
            choices.append(selection.choose("native", "a", tf.float32, GPU))

    tf.function(lambda: mirrored.run(replica), autograph=False)()
    assert choices == [selection.NATIVE] * 2
    assert checked_on_cpu == [GPU]


def spoil_the_rate(monkeypatch, only_under_xla):
    """On CPU:1, which stands for the GPU."""
    update = native.update

    def slightly_off(step, operands, *more):
        if "CPU:1" in operands[0].weight.device and not (only_under_xla and tf.executing_eagerly()):
            step = dataclasses.replace(step, learning_rate=step.learning_rate * 1.001)
        return update(step, operands, *more)

    monkeypatch.setattr(native, "update", slightly_off)


def test_a_gpu_that_fails_the_check(checked_on_cpu, monkeypatch):
    spoil_the_rate(monkeypatch, only_under_xla=False)
    assert_falls_back_with_one_warning(GPU, "failed their self-check on .*GPU:0: lamb differs")


def test_a_failure_under_xla_switches_off_only_that_path(checked_on_cpu, monkeypatch):
    spoil_the_rate(monkeypatch, only_under_xla=True)
    choose = selection.choose
    monkeypatch.setattr(selection, "choose", lambda a, b, c, _, xla: choose(a, b, c, GPU, xla))
    table, optimizer = tf.Variable(tf.zeros([3, 1])), fo.FusedSGD(1.0, 0.5, lazy=True)
    stepper(optimizer, [table], "graph")(rows([1], [[1.0]]))
    assert "native" in optimizer.summary(None)
    with pytest.warns(RuntimeWarning, match="lamb differs by .* under XLA"):
        stepper(optimizer, [table], "xla")(rows([1], [[1.0]]))
    assert "portable (self-check failed under XLA)" in optimizer.summary(None)
    stepper(optimizer, [table], "graph")(rows([1], [[1.0]]))
    assert "native" in optimizer.summary(None)
    assert_close([table], [np.array([[0], [-1 - 1.5 - 1.75], [0]])])


@pytest.mark.long
def test_the_check_command():
    output = finish(start_python("-m", "tf_fusedopt", "check"))
    assert f"tf_fusedopt {fo.__version__}, TensorFlow {tf.__version__}" in output
    assert f"Instruction set: {library.load().instruction_set}" in output
    assert f"CUDA build: {library.load().cuda_build or 'none'}" in output
    assert "CPU:0, without XLA: native matches portable" in output
    assert "CPU:0, with XLA: native matches portable" in output
    assert "Saving and loading: training resumes exactly" in output
    failed = start_python("-m", "tf_fusedopt", "check", TF_FUSEDOPT_MAX_ISA="mmx")
    assert "TF_FUSEDOPT_MAX_ISA must be" in finish(failed, status=1)


def test_another_keras_backend_is_refused():
    output = run_code("import tf_fusedopt", status=1, KERAS_BACKEND="torch")
    assert "needs Keras's TensorFlow backend, but it is 'torch'" in output
