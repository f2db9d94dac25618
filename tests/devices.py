"""The kind of device that this process tests: GPUs if it sees any, and otherwise CPUs."""

import os

import tensorflow as tf
from tensorflow.python.ops import gen_nn_ops

_GPUS = tf.config.list_physical_devices("GPU")
ON_GPUS = bool(_GPUS)
FIRST, SECOND = ("GPU:0", "GPU:1") if ON_GPUS else ("CPU:0", "CPU:1")
_MEGABYTES_OF_HALF_A_GPU = 2048


def configure():
    """Before TensorFlow starts. The strategies need two devices."""
    part = tf.config.LogicalDeviceConfiguration
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [part()] * 2)
    is_rank = "JOB_KIND" in os.environ
    if len(_GPUS) == 1 and not is_rank:
        tf.config.set_logical_device_configuration(_GPUS[0], [part(_MEGABYTES_OF_HALF_A_GPU)] * 2)
    if ON_GPUS:
        gen_nn_ops.bias_add_grad = _gradient_of_a_bias


def _gradient_of_a_bias(out_backprop, data_format):
    """Many tests compare bits. TensorFlow's GPU kernel takes whichever of two sums ran faster."""
    axes = list(range(out_backprop.shape.rank))
    del axes[1 if data_format == b"NCHW" else -1]
    return tf.reduce_sum(out_backprop, axes)
