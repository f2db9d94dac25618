"""Models the speed of the CUDA kernels from their machine code (SASS), with no GPU.

A case is a call of the C ABI. Its launches are recorded, one warp of each is traced through the
kernel's instructions, and the trace is replayed on a model of one scheduler. Registers, bytes and
instructions are counts. Times are modelled, from rates that were not measured here.
"""
