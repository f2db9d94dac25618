"""`Quantized` and `LocalUpdates` on two workers: with one replica each, and with two."""

import pytest

from tests.distribution.slow_link_scenarios import ON_SLOW_LINKS
from tests.distribution.worlds import workers


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("scenario", ON_SLOW_LINKS)
def test_workers(scenario):
    scenario(workers())
