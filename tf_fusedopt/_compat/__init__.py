"""Holds all code that relies on private parts of Keras and TensorFlow.

tests/test_compat.py tests it.
"""
