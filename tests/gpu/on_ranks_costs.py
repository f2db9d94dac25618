"""How often a step on real ranks makes the host wait for a GPU.

On Gloo, the input of each collective goes through the host too, and is counted here.
"""

import keras
import pytest

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from tests.gpu.counted_step import FEATURES, counts_of, waits_in

pytestmark = pytest.mark.softgpu
WARM_UP = {"min_size": 5, "sparsity": (0.5, 0.9), "rampup_steps": 2}
# The waits in a step, in the last step of a window, and in a step with a table.
KINDS = {
    "dense": (fo.FusedAdam, {}, 3, 5, 6),
    "portable": (fo.FusedAdam, {"implementation": "portable"}, 3, 5, 7),
    "dgc": (fo.DGCMomentum, {"min_size": 5}, 4, 5, 5),
    "warm-up": (fo.DGCMomentum, WARM_UP, 5, 5, 6),
    "sharded": (fo.DistributedFusedLAMB, {}, 9, 10, 9),
}


@pytest.mark.sweep(3)
@pytest.mark.parametrize("feature", ["global", "window", "value"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_waits_of_two_steps(kind, feature):
    cls, options, step, window, table = KINDS[kind]
    counted = counts_of(
        lambda: hvd.DistributedOptimizer(cls(**options, **FEATURES[feature])), feature == "value"
    )
    # Inside a window, a step only chooses its branch.
    expected = {"global": [step, step], "window": [1, window], "value": [table, table]}
    assert waits_in(counted) == expected[feature]
    assert (counted[1].our_launches > 0) == (kind != "portable")


def test_a_stock_optimizer_takes_four_more_than_alone():
    wrapped = counts_of(lambda: hvd.DistributedOptimizer(keras.optimizers.SGD()), False)
    alone = counts_of(keras.optimizers.SGD, False)
    assert waits_in(wrapped) == [each + 4 for each in waits_in(alone)]
