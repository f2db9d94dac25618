"""`python -m custom_ops.builder` builds into the checkout, for this environment's TensorFlow."""

from custom_ops.builder.compiler import SOURCE_ROOT
from custom_ops.builder.headers import installed_headers
from custom_ops.builder.library import build_libraries

build_libraries([installed_headers()], SOURCE_ROOT.parent / "tf_fusedopt")
