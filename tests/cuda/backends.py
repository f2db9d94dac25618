"""The backends of tests/gpu_check's cases that need neither a GPU nor PyTorch."""

import ctypes

import numpy as np

from tests import softgpu
from tests.gpu_check.backend import Backend

_libc = ctypes.CDLL(None)
_libc.malloc.restype, _libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
_libc.free.argtypes = [ctypes.c_void_p]
_MEMCPY_DEFAULT = 4


class HostBuffer:
    """Ends where its allocation does, so that a sanitizer sees an overrun of one byte."""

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


class Cpu(Backend):
    ignores_stray_rows = False

    def upload(self, array, shifted=False):
        return HostBuffer(array, shifted)

    def launch(self, step):
        self.library.run_on_cpu(step)


class DeviceMemory:
    """Of the software GPU, which faults on an access past its last word."""

    def __init__(self, size):
        self._runtime, self._start = softgpu.library(), ctypes.c_void_p()
        size = ctypes.c_size_t(max(size, 1))  # An empty array still needs an address.
        assert self._runtime.cudaMalloc(ctypes.byref(self._start), size) == 0
        self.address = self._start.value

    def __del__(self):
        self._runtime.cudaFree(self._start)


class DeviceBuffer(DeviceMemory):
    def __init__(self, array, shifted):
        super().__init__(array.nbytes + array.itemsize * shifted)
        self._like = array
        self.address += array.itemsize * shifted
        self._copy(ctypes.c_void_p(self.address), array.tobytes())

    def read(self):
        result = np.empty(self._like.shape, self._like.dtype)
        self._copy(ctypes.c_void_p(result.ctypes.data), ctypes.c_void_p(self.address))
        return result

    def _copy(self, to, source):
        size = ctypes.c_size_t(self._like.nbytes)
        assert self._runtime.cudaMemcpyAsync(to, source, size, _MEMCPY_DEFAULT, None) == 0


class SoftwareGpu(Backend):
    def upload(self, array, shifted=False):
        return DeviceBuffer(array, shifted)

    def launch(self, step):
        scratch = self.new_scratch(step)
        self.library.run_on_gpu(step, scratch.address, None)


class Controls(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("backwards", "last_blocks", "failing_launch"),
            *("launches", "largest_grid", "open_contexts"),
        )
    )


class EmulatedGpu(Backend):
    def __init__(self, library, backwards=False, stream=3):
        super().__init__(library)
        self.controls = Controls.in_dll(library.symbols, "emulation_controls")
        self.backwards, self.stream = backwards, stream

    def upload(self, array, shifted=False):
        return HostBuffer(array, shifted)

    def launch(self, step):
        self.controls.backwards, self.controls.launches = self.backwards, 0
        scratch = self.new_scratch(step)
        try:
            self.library.run_on_gpu(step, scratch.address, self.stream)
        finally:
            assert self.controls.open_contexts == 0
