"""Python runs this in each process that a test starts. It saves half of the start-up."""

import atexit
import gc
import os
import sys

gc.set_threshold(50_000)
atexit.register(gc.freeze)
if os.environ.get("LEAN_IMPORTS"):  # Keras imports these if it finds them.
    sys.modules.update(dict.fromkeys(["jax", "matplotlib", "pandas", "scipy", "sklearn"]))
