"""`Quantized` and `LocalUpdates` on two workers: with one replica each, and with two."""

import pytest

from tests.distribution.slow_link_scenarios import ON_SLOW_LINKS
from tests.distribution.worlds import workers


# TensorFlow cannot create a bfloat16 variable under this strategy.
@pytest.mark.long
@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("scenario", [each for each in ON_SLOW_LINKS if "bfloat16" not in each.id])
def test_workers(scenario):
    scenario(workers())
