"""`python -m custom_ops.builder` builds the library into the checkout, for work on the sources."""

from custom_ops.builder.compiler import SOURCE_ROOT
from custom_ops.builder.library import build_library
from custom_ops.builder.target import find_target

target = find_target()
build_library(target, SOURCE_ROOT.parent / "tf_fusedopt" / target.library_name)
