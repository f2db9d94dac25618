"""The scenarios under `MirroredStrategy`."""

import pytest

from tests.distribution.scenarios import EVERYWHERE, WITH_SHARED_BATCHES
from tests.distribution.worlds import Mirrored


@pytest.mark.sweep(10)
@pytest.mark.parametrize("scenario", EVERYWHERE + WITH_SHARED_BATCHES)
def test_mirrored(scenario, mirrored, tmp_path):
    scenario(Mirrored(mirrored, tmp_path))
