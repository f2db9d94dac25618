"""Runs a call through the C ABI: copies its arrays to a device, and the results back."""

import numpy as np

from tests.gpu_check import abi
from tests.gpu_check.compare import MismatchError


class Backend:
    """A subclass says what a buffer is and how a step is launched.

    A buffer is made from (array, shifted), and has `address` and `read()`. With `shifted` it lies
    one element past an aligned address.
    """

    ignores_stray_rows = True

    def __init__(self, library):
        self.library = library

    def upload(self, array, shifted=False):
        raise NotImplementedError

    def launch(self, step):
        raise NotImplementedError

    def new_scratch(self, step):
        # All ones are NaN, which spreads if anything is read before it is written.
        return self.upload(np.full(self.library.scratch_bytes(step), 0xFF, np.uint8))

    def run(self, call):
        uploaded = []

        def address_of(array, shifted):
            uploaded.append((array, self.upload(array, shifted)))
            return uploaded[-1][1].address

        step = self.library.step(call, address_of)
        square_sum = self.upload(np.array(-1.0))
        step.square_sum = square_sum.address if call.result is None else None
        self.launch(step)

        state = {id(each.arrays.get(name)) for each in call.tensors for name in abi.STATE}
        state.add(id(call.result))
        for array, buffer in uploaded:
            result = buffer.read()
            if id(array) in state:
                array[...] = result
            elif result.tobytes() != array.tobytes():
                raise MismatchError("an input was written to")
        return float(square_sum.read())
