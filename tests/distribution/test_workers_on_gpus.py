"""Two workers on one machine take NCCL only if each replica has a GPU of its own."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

_WORKER = """
import json, sys
import tensorflow as tf
import tf_fusedopt as fo
from tests import softgpu

if (parts := int(sys.argv[1])) > 1:
    halves = [tf.config.LogicalDeviceConfiguration(memory_limit=256)] * parts
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("GPU")[0], halves)
strategy = fo.MultiWorkerMirroredStrategy()
with strategy.scope():
    weight, optimizer = tf.Variable(tf.zeros(4)), fo.FusedSGD(1.0, implementation="native")
    optimizer.build([weight])
step = tf.function(lambda: strategy.run(lambda: optimizer.apply([tf.ones(4)], [weight])))
with softgpu.counting() as counts:
    step()
    result = weight.numpy().tolist()
print(json.dumps([result, counts.totals["collective_bytes"] > 0]), flush=True)
strategy.reduce("SUM", strategy.run(lambda: tf.ones(())), None).numpy()  # They end together.
"""


@pytest.mark.long
@pytest.mark.softgpu
@pytest.mark.parametrize(
    ("gpus", "parts", "takes_nccl"),
    [("00", 1, False), ("01", 1, True), ("01", 2, False)],
    ids=["shared", "own", "split"],
)
def test_workers_take_nccl_or_say_why_not(gpus, parts, takes_nccl, tmp_path):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in gpus]
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in held]}
    with ExitStack() as stack:
        workers = []
        for index, gpu in enumerate(gpus):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            worker = subprocess.Popen(
                [sys.executable, "-c", _WORKER, str(parts)],
                env=os.environ | {"TF_CONFIG": config, "CUDA_VISIBLE_DEVICES": gpu},
                stdout=subprocess.PIPE,
                stderr=stack.enter_context((tmp_path / f"{index}.log").open("w")),
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        for index, worker in enumerate(workers):
            output, _ = worker.communicate(timeout=300)
            log = (tmp_path / f"{index}.log").read_text()
            assert worker.returncode == 0, log
            assert json.loads(output) == [[-2 * parts] * 4, takes_nccl]
            assert ("through the host" in log) != takes_nccl
