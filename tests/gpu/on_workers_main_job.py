"""The main job on two workers, with a GPU each."""

import pytest

from tests.distribution.worlds import workers
from tests.gpu.main_job import train_beside_the_cpu

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_it_matches_the_cpu(mode):
    model = train_beside_the_cpu(workers(), jit_compile=mode == "xla")
    assert model.jit_compile == (mode == "xla")
