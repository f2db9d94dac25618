"""XLA on two workers: with one replica each, and with two."""

import pytest

from tests.distribution.worlds import workers
from tests.distribution.xla_scenarios import UNDER_A_STRATEGY


@pytest.mark.long
@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("scenario", UNDER_A_STRATEGY)
def test_workers(scenario):
    scenario(workers())
