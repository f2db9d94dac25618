"""One interface to an optimizer step's arithmetic, and its two implementations.

"Native" is this package's C++ and CUDA kernels. "Portable" is plain TensorFlow ops.
"""
