import os

import pytest

from benchmarks.sass_model.launches import Build
from custom_ops.builder.cuda import UnusableToolkitError, require_toolkit
from tests.cuda.tools import lacking


@pytest.fixture(scope="session")
def toolkit():
    try:
        return require_toolkit(os.environ.get("TF_FUSEDOPT_CUDA_ARCHS", ""))
    except UnusableToolkitError as error:
        lacking(f"a CUDA toolkit, but {error}")


@pytest.fixture(scope="session")
def modelled(toolkit):
    """The kernels' machine code, with that of the T4 and the H100 among it."""
    return Build(" ".join(map(str, {75, 90, *toolkit.architectures})))
