"""Compiles exported steps for an H100 that is not there. It runs in an environment of its own."""

from __future__ import annotations

import sys
from pathlib import Path

import jax
import numpy as np
from jax._src import xla_bridge
from jax._src.interpreters import mlir
from jax.extend import backend
from jaxlib import xla_client

from tests.gpu_check import exported

# What XLA reads from the driver of an H100 SXM.
_DEVICE = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "registers_per_core_limit": 65536,
    "registers_per_block_limit": 65536,
    "core_count": 132,
    "fpus_per_core": 128,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 << 20,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "cuda_compute_capability": "{ major: 9 }",
}
_TARGET = (
    f"gpu_device_info {{ {' '.join(f'{name}: {value}' for name, value in _DEVICE.items())} }} "
    'platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 } '
    'device_description_str: "NVIDIA H100 80GB HBM3"'
)


def compile_step(hlo: str) -> None:
    """XLA_FLAGS say where the optimized program and the report of its memory go."""
    xla_bridge._discover_and_register_pjrt_plugins()
    topology = xla_bridge._topology_factories["cuda"]("", target_config=_TARGET, topology="1x1x1")
    (device,) = topology._make_compile_only_devices()
    options = backend.get_compile_options(1, 1, device_assignment=np.array([[0]]))
    with mlir.make_ir_context():
        module = mlir.ir.Module.parse(exported.as_stablehlo(hlo))
        try:
            device.client.compile(module, xla_client.DeviceList((device,)), options)
        except jax.errors.JaxRuntimeError as error:
            # Our handler is looked up last, once both files are written.
            if "tf_fusedopt_step" not in str(error):
                raise


if __name__ == "__main__":
    compile_step(Path(sys.argv[1]).read_text())
