"""The scenarios on two workers: with one replica each, and with two."""

import pytest

from tests.distribution.scenarios import BETWEEN_PROCESSES, EVERYWHERE, WITH_SHARED_BATCHES
from tests.distribution.worlds import workers


@pytest.mark.sweep("fit_matches_one_device-clip")
@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("scenario", EVERYWHERE + WITH_SHARED_BATCHES + BETWEEN_PROCESSES)
def test_workers(scenario):
    scenario(workers())
