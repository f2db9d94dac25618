"""What runs on the emulated GPU, under AddressSanitizer. emulator.py starts it."""

import mmap
import sys

import numpy as np

from tests.cuda.backends import EmulatedGpu, HostBuffer
from tests.gpu_check import abi, codes, compression, narrow, pieces, sums
from tests.gpu_check.cases import CASES, CHUNK, GROUPS
from tests.gpu_check.compare import check_case, check_same_bits

_MAP_NORESERVE = 0x4000


def _both_orders(library):
    return EmulatedGpu(library), EmulatedGpu(library, backwards=True)


def cases(library, *names):
    for name in names:
        check_same_bits(CASES[name], *_both_orders(library))


def group(library, name):
    cases(library, *(case.name for case in GROUPS[name]))


def stages(library, name):
    kind = {"entries": compression, "codes": codes, "pieces": pieces}[name]
    for case in kind.CASES:
        for backend in _both_orders(library):
            kind.check(case, backend)


def rounds_narrow_state(library):
    for case in narrow.CASES:
        narrow.check_same_bits(case, _both_orders(library))


def accumulates(library):
    assert len(set(map(sums.rounding, _both_orders(library)))) == 1
    for backend in _both_orders(library):
        sums.runs(backend)


def errors(library):
    case, gpu = CASES["huge_clipnorm/sgd"], EmulatedGpu(library)
    check_case(case, EmulatedGpu(library, stream=None))
    for launch in range(1, gpu.controls.launches + 1):
        gpu.controls.failing_launch = launch
        message = _error_of(lambda: check_case(case, gpu))
        assert message == "CUDA error 701 while launching a kernel: the emulated runtime refused"
        assert gpu.controls.launches == launch, "a launch followed the one that failed"
    gpu.controls.failing_launch = 0
    check_case(case, gpu)  # No error is left over.

    message = _error_of(lambda: check_case(case, EmulatedGpu(library, stream=99)))
    assert message.startswith("CUDA error 400 while finding the stream's context")
    assert gpu.controls.launches == 0


def copy(library):
    values = np.arange(7, dtype=np.float32)
    source, target = HostBuffer(values, False), HostBuffer(np.zeros_like(values), True)
    arguments = target.address, source.address, values.nbytes
    assert "CUDA error 400" in _error_of(lambda: library.copy_on_gpu(*arguments, 99))
    assert not target.read().any()
    library.copy_on_gpu(*arguments, 2)
    assert np.array_equal(target.read(), values)


def past_two_to_the_31(library):
    """Only the pages that are touched exist, and only the last blocks of each grid run."""
    gpu, size = EmulatedGpu(library), 2**32 + 3 * CHUNK + 5
    gpu.controls.last_blocks = 2
    for shift in (0, 1):
        weight, gradient = _untouched(size + shift)[shift:], _untouched(size)
        tail = np.arange(1, CHUNK + 1, dtype=np.float32)
        gradient[-CHUNK:] = tail
        after = {"weight": np.zeros(4, np.float32), "gradient": np.ones(4, np.float32)}
        tensors = [abi.Tensor(abi.DENSE, 0, {"weight": weight, "gradient": gradient})]
        _run_sgd(gpu, [*tensors, abi.Tensor(abi.DENSE, 0, after)])
        assert np.array_equal(weight[-CHUNK:], -0.5 * tail)
        assert np.array_equal(after["weight"], [-0.5] * 4)
    assert 1000 < gpu.controls.largest_grid <= 16385

    table = _untouched(2**32 + 64).reshape(-1, 2)
    rows = np.array([1, 2**31 + 7, 2**31 + 7, len(table) - 1])
    arrays = {"weight": table, "gradient": np.ones((4, 2), np.float32), "rows": rows}
    _run_sgd(gpu, [abi.Tensor(abi.SPARSE, abi.LAZY, arrays)])
    assert np.array_equal(table[rows, 1], [-0.5, -1, -1, -0.5])
    assert np.count_nonzero(table[:64]) == 2


def _untouched(size):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    return np.frombuffer(mmap.mmap(-1, 4 * size, flags), np.float32)


def _run_sgd(gpu, tensors):
    inputs = {
        "micro_step": np.array(0, np.int64),
        "learning_rate": np.array(0.5, np.float32),
        "divisor": np.array(1, np.float32),
        "settings": np.full(len(gpu.library.setting_names("sgd")), 0.5),
    }
    call = abi.Call(abi.UPDATE, "sgd", inputs, tensors)
    step, square_sum = gpu.library.step(call, lambda array, _: array.ctypes.data), np.zeros(1)
    step.square_sum = square_sum.ctypes.data
    gpu.launch(step)


def _error_of(action):
    try:
        action()
    except abi.KernelError as error:
        return str(error)
    raise AssertionError("no error was reported")


if __name__ == "__main__":
    globals()[sys.argv[2]](abi.Library(sys.argv[1]), *sys.argv[3:])
    print("scenario passed")
