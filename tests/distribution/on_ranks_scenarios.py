"""The scenarios under Horovod."""

import pytest

from tests.distribution.scenarios import BETWEEN_PROCESSES, EVERYWHERE
from tests.distribution.worlds import Ranks


@pytest.mark.sweep(
    "fit_matches_one_device-clip", "fit_matches_one_device-owners", "no_bit-sharded_unmeasured"
)
@pytest.mark.parametrize("scenario", EVERYWHERE + BETWEEN_PROCESSES)
def test_horovod(scenario):
    scenario(Ranks())
