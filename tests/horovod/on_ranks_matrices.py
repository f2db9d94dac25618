"""Rules on matrices, whose ranks share the work."""

import keras
import pytest

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from examples.soap import SOAP
from tests.helpers import assert_close, assert_same_bits, snapshot
from tests.horovod.on_rank import FOLDER, SIZE, assert_alike_on_all_ranks, fit_shard
from tests.own_rules import RowScaled

pytestmark = [pytest.mark.long, pytest.mark.ranks(2, 3)]


def compiled(optimizer, seed=0):
    keras.utils.set_random_seed(seed)
    hidden = [keras.layers.Dense(16, "tanh") for _ in range(4)]
    model = keras.Sequential([keras.Input((6,)), *hidden, keras.layers.Dense(2)])
    model.compile(hvd.DistributedOptimizer(optimizer), "mse")
    return model


@pytest.mark.parametrize("cls", [fo.Muon, SOAP])
def test_the_weights_and_the_slots_stay_alike(cls):
    """SOAP's bases of a small batch would show any difference in rounding."""
    model = compiled(cls(0.01))
    fit_shard(model)
    assert_alike_on_all_ranks([*model.weights, *model.optimizer.variables])


@pytest.mark.parametrize("cls", [fo.Muon, RowScaled])
def test_owned_state_resumes_from_a_checkpoint_sharded_or_not(cls):
    options = {"epsilon": 0.01} | ({"ns_dtype": "float32"} if cls is fo.Muon else {})
    model, folder = (
        compiled(cls(0.01, shard_state=True, **options)),
        FOLDER / f"{cls.__name__}{SIZE}",
    )
    fit_shard(model)
    hvd.save_checkpoint(model, folder)
    sharded, whole = (compiled(cls(0.01, shard_state=s, **options), 1) for s in (True, False))
    for resumed in (sharded, whole):
        hvd.restore_checkpoint(resumed, folder)
    for each in (model, sharded, whole):
        fit_shard(each)
    assert_same_bits(sharded.weights, snapshot(model.weights))
    assert_close(whole.weights, model.weights, 1e-4)
