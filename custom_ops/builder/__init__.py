"""Compiles the native library."""
