"""Checks and times the kernels by their C ABI, with no TensorFlow. See docs/architecture.md."""
