"""Runs the CPU kernels on threads, against the oracle. The process has a sanitizer preloaded."""

import ctypes
import sys
from dataclasses import replace

import numpy as np

from tests.cuda.backends import HostBuffer
from tests.gpu_check import abi, codes, compression, narrow, pieces
from tests.gpu_check.backend import Backend
from tests.gpu_check.cases import CASES, Variable
from tests.gpu_check.compare import check_case

# Several chunks each, and enough elements to wake the helpers.
_LARGE = [
    Variable((70001,)),
    Variable((40003,), dtype=np.float16, penalty=(0.01, 0.02)),
    Variable((9001, 5), ("sparse",)),
    Variable((3, 130, 171)),
]
_SHARED_OUT = (
    "mixed/lamb",
    "lazy/lars",
    "marks/lamb",
    "sum/lars",
    "overwrite/lamb",
    "edges/sgd",
    "mixed/adafactor",
)


class ThreadedCpu(Backend):
    ignores_stray_rows = False

    def upload(self, array, shifted=False):
        return HostBuffer(array, shifted)

    def launch(self, step):
        error = abi.FoError()
        if self.library.symbols.run_on_threads(ctypes.byref(step), ctypes.byref(error)):
            raise abi.KernelError(error.message.decode())


def threaded(backend):
    for name in _SHARED_OUT:
        check_case(replace(CASES[name], variables=[*CASES[name].variables, *_LARGE]), backend)
    for case in compression.CASES:
        compression.check(case, backend)
    for case in codes.CASES:
        codes.check(case, backend)
    for case in narrow.CASES:
        if case.rule not in ("momentum", "lion"):  # This build lacks them.
            narrow.check(case, backend)


def everything(backend):
    threaded(backend)
    for case in CASES.values():
        if case.name.endswith(("/sgd", "/amsgrad", "lamb", "/lars", "ftrl", "/adafactor")):
            check_case(case, backend)
    for case in pieces.CASES:
        pieces.check(case, backend)


def faulty(backend):
    """Lets two threads update one weight, or for AddressSanitizer gives a short gradient."""
    weight, gradient = np.zeros(2**21, np.float32), np.ones(2**21, np.float32)
    buffers = {}

    def address_of(array, _):
        stored = array[:-1] if array is gradient and sys.argv[1].endswith("asan.so") else array
        return buffers.setdefault(id(array), HostBuffer(stored, False)).address

    inputs = dict.fromkeys(("learning_rate", "divisor"), np.ones(1, np.float32))
    inputs["settings"] = backend.library.settings("sgd")
    tensors = [abi.Tensor(abi.DENSE, 0, {"weight": weight, "gradient": gradient})] * 2
    call = abi.Call(abi.UPDATE, "sgd", {**inputs, "micro_step": np.array(0)}, tensors)
    step = backend.library.step(call, address_of)
    step.square_sum = address_of(np.zeros(1), False)
    for _ in range(20):
        backend.launch(step)


if __name__ == "__main__":
    globals()[sys.argv[2]](ThreadedCpu(abi.Library(sys.argv[1])))
    print("passed")
