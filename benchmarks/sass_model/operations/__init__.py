"""What each opcode does to a warp. Importing the modules fills the table."""

from benchmarks.sass_model.operations import control, floats, integers, memory  # noqa: F401
from benchmarks.sass_model.operations.table import find_operation

__all__ = ["find_operation"]
