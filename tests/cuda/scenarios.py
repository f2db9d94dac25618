"""What runs on the emulated GPU, under AddressSanitizer. emulator.py starts it."""

import ctypes
import mmap
import sys
from dataclasses import replace

import numpy as np

from tests.gpu_check import abi, codes, compression, narrow, pieces, sums
from tests.gpu_check.backend import Backend
from tests.gpu_check.cases import CASES, CHUNK, EVERY_ARRAY, GROUPS
from tests.gpu_check.compare import check_case, takes_no_norm
from tests.gpu_check.shapes import MODELS

_libc = ctypes.CDLL(None)
_libc.malloc.restype, _libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
_libc.free.argtypes = [ctypes.c_void_p]
_MAP_NORESERVE = 0x4000


class Controls(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("backwards", "last_blocks", "failing_launch"),
            *("launches", "largest_grid", "open_contexts"),
        )
    )


class Buffer:
    """Ends where its allocation does, so that the sanitizer sees an overrun of one byte."""

    def __init__(self, array, shifted):
        self._like, self._free = array, _libc.free
        self._start = _libc.malloc(array.nbytes + array.itemsize * shifted)
        self.address = self._start + array.itemsize * shifted
        ctypes.memmove(self.address, array.tobytes(), array.nbytes)

    def read(self):
        data = ctypes.string_at(self.address, self._like.nbytes)
        return np.frombuffer(data, self._like.dtype).reshape(self._like.shape)

    def __del__(self):
        self._free(self._start)


class EmulatedGpu(Backend):
    def __init__(self, library, backwards=False, stream=3):
        super().__init__(library)
        self.controls = Controls.in_dll(library.symbols, "emulation_controls")
        self.backwards, self.stream = backwards, stream

    def upload(self, array, shifted=False):
        return Buffer(array, shifted)

    def launch(self, step):
        self.controls.backwards, self.controls.launches = self.backwards, 0
        scratch = self.new_scratch(step)
        try:
            self.library.run_on_gpu(step, scratch.address, self.stream)
        finally:
            assert self.controls.open_contexts == 0


class Cpu(EmulatedGpu):
    ignores_stray_rows = False

    def launch(self, step):
        self.library.run_on_cpu(step)


def group(library, name):
    """Any order of threads gives the same bits, and without a norm they are the CPU's too."""
    for case in GROUPS[name]:
        bits = check_case(case, EmulatedGpu(library))
        assert bits == check_case(case, EmulatedGpu(library, backwards=True)), case.name
        on_cpu = check_case(case, Cpu(library))
        assert bits == on_cpu or not takes_no_norm(case), f"{case.name} has other bits on the CPU"


def cases(library, *names):
    for name in names:
        check_case(CASES[name], EmulatedGpu(library))


def compresses(library, *names):
    for kind, case in ((each, case) for each in (compression, codes) for case in each.CASES):
        if not names or case.name in names:
            for backend in (
                EmulatedGpu(library),
                EmulatedGpu(library, backwards=True),
                Cpu(library),
            ):
                kind.check(case, backend)


def updates_pieces(library):
    for case in pieces.CASES:
        for backend in (EmulatedGpu(library), EmulatedGpu(library, backwards=True), Cpu(library)):
            pieces.check(case, backend)


def rounds_narrow_state(library):
    backends = EmulatedGpu(library), EmulatedGpu(library, backwards=True), Cpu(library)
    for case in narrow.CASES:
        narrow.check_same_bits(case, backends)


def rounds_accumulators(library):
    backends = EmulatedGpu(library), EmulatedGpu(library, backwards=True), Cpu(library)
    assert len(set(map(sums.rounding, backends))) == 1


def sums_in_runs(library):
    sums.runs(EmulatedGpu(library))


def bits_at_any_address(library):
    case = CASES["global_clipnorm/lamb"]
    moved = [replace(each, shifted=EVERY_ARRAY) for each in case.variables]
    gpu = EmulatedGpu(library)
    assert check_case(case, gpu) == check_case(replace(case, variables=moved), gpu)


def errors(library):
    case, gpu = CASES["clipnorm/lamb"], EmulatedGpu(library)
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
    source, target = Buffer(values, False), Buffer(np.zeros_like(values), True)
    arguments = target.address, source.address, values.nbytes
    assert "CUDA error 400" in _error_of(lambda: library.copy_on_gpu(*arguments, 99))
    assert not target.read().any()
    library.copy_on_gpu(*arguments, 2)
    assert np.array_equal(target.read(), values)


def launches(library):
    """Prints how many launches a step takes."""
    gpu = EmulatedGpu(library)
    gpu.controls.last_blocks = 1
    for model, sizes in MODELS.items():
        for rule, clip in (
            ("adam", None),
            ("adam", "global_clipnorm"),
            ("lamb", "global_clipnorm"),
        ):
            names = ("weight", "gradient", *abi.SLOTS[:2])
            tensors = [
                abi.Tensor(abi.DENSE, 0, {name: _untouched(size) for name in names})
                for size in sizes
            ]
            _run_in_place(gpu, rule, tensors, clip)
            print(f"{model} {rule} {clip}: {gpu.controls.launches}")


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
        _run_in_place(gpu, "sgd", [*tensors, abi.Tensor(abi.DENSE, 0, after)])
        assert np.array_equal(weight[-CHUNK:], -0.5 * tail)
        assert np.array_equal(after["weight"], [-0.5] * 4)
    assert 1000 < gpu.controls.largest_grid <= 16385

    table = _untouched(2**32 + 64).reshape(-1, 2)
    rows = np.array([1, 2**31 + 7, 2**31 + 7, len(table) - 1])
    arrays = {"weight": table, "gradient": np.ones((4, 2), np.float32), "rows": rows}
    _run_in_place(gpu, "sgd", [abi.Tensor(abi.SPARSE, abi.LAZY, arrays)])
    assert np.array_equal(table[rows, 1], [-0.5, -1, -1, -0.5])
    assert np.count_nonzero(table[:64]) == 2


def _untouched(size):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    return np.frombuffer(mmap.mmap(-1, 4 * size, flags), np.float32)


def _run_in_place(gpu, rule, tensors, clip=None):
    inputs = {
        "micro_step": np.array(0, np.int64),
        "learning_rate": np.array(0.5, np.float32),
        "divisor": np.array(1, np.float32),
        "settings": np.full(len(gpu.library.setting_names(rule)), 0.5),
    }
    call = abi.Call(abi.UPDATE, rule, inputs, tensors, abi.CLIPS.index(clip))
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
