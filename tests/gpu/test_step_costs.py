"""What the manual says that a step costs on GPUs, as the software GPU counts it."""

import keras
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests import softgpu
from tests.gpu.counted_step import FEATURES, counts_of, waits_in
from tests.helpers import OPTIMIZERS, in_mode
from tests.scenario import Scenario, Spec
from tf_fusedopt._core.optimizer import checks_of

pytestmark = [pytest.mark.softgpu, pytest.mark.filterwarnings("ignore:`lazy=True` does not apply")]
WITH_AN_EXCHANGE = (fo.DGCMomentum, fo.DistributedFusedLAMB)


def maker(cls, feature, implementation="native", **more):
    options = {**FEATURES[feature], "implementation": implementation, **more}
    if feature in ("window", "value") and "lazy" in checks_of(cls):
        options["lazy"] = True

    def make():
        optimizer = cls(**options | ({"min_size": 5} if cls is fo.DGCMomentum else {}))
        if cls is fo.Muon:  # The variables are too thin to be chosen.
            optimizer.add_group(var_names=".", rule="muon")
        return optimizer

    return make


def test_a_wait_is_counted():
    """Keras's wrapper branches on whether the gradients are finite."""
    assert min(waits_in(counts_of(keras.optimizers.SGD, sparse=False))) > 0


# The stages do not know the rule, so one rule takes them all on the slower path.
@pytest.mark.sweep(17)
@pytest.mark.parametrize(
    ("cls", "feature", "implementation"),
    [
        (cls, feature, implementation)
        for cls in OPTIMIZERS
        for feature in FEATURES
        for implementation in ("native", "portable")
        if implementation == "native"
        or feature == "global"
        or cls in (fo.FusedAdam, *WITH_AN_EXCHANGE)
    ],
)
def test_one_gpu_makes_the_host_wait_only_for_a_branch(cls, feature, implementation):
    counted = counts_of(maker(cls, feature, implementation), sparse=True)
    # Even alone, these run their exchange or their products in a branch.
    branches = feature == "window" and cls in (*WITH_AN_EXCHANGE, fo.FusedMuon, fo.Muon)
    assert waits_in(counted) == [int(branches)] * 2
    assert [each.our_launches > 0 for each in counted] == [implementation == "native"] * 2


@pytest.mark.sweep(2)
@pytest.mark.parametrize("feature", FEATURES)
def test_under_xla_a_step_is_replayed_from_a_graph(feature):
    counted = counts_of(maker(fo.FusedAdam, feature), sparse=True, jit_compile=True)
    assert waits_in(counted) == [0, 0]
    assert all(0 < each.our_launches == each.our_launches_in_graphs for each in counted)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("master_weights", ["remainder", "none"])
@pytest.mark.parametrize(
    ("cls", "implementation"),
    [(fo.FusedAdam, "portable"), (fo.FusedMuon, "native"), (fo.DGCMomentum, "portable")],
)
def test_narrow_state_stays_on_the_gpu(cls, implementation, master_weights, monkeypatch):
    monkeypatch.setattr("tf_fusedopt._state.layout.MIN_ELEMENTS_FOR_INT8", 1)
    formats = {"state_dtype": "int8", "master_weights": master_weights}
    counted = counts_of(maker(cls, "value", implementation, **formats), sparse=True)
    assert waits_in(counted) == [0, 0]


@pytest.mark.parametrize(
    ("cls", "waits"), [(fo.FusedAdam, 0), (fo.DistributedFusedLAMB, 0), (fo.DGCMomentum, 2)]
)
def test_replicas_do_not_go_through_the_host(cls, waits, mirrored):
    counted = counts_of(maker(cls, "global"), False, mirrored)
    assert waits_in(counted) == [waits] * 2
    assert all(each.our_launches > 0 for each in counted)


@pytest.mark.parametrize("lazy", [False, True])
def test_the_portable_path_is_right_without_its_branches(lazy):
    options = {"gradient_accumulation_steps": 2, "global_clipnorm": 1.0, "skip_nonfinite": True}
    specs = [Spec((5, 3)), Spec((9, 2), "bfloat16", sparse=True), Spec((3,), missing=(0, 1))]
    options |= {"use_ema": True, "ema_overwrite_frequency": 2, "weight_decay": 0.1, "lazy": lazy}
    Scenario("adam", specs, options, "portable", overflows=(2,), steps=9).check()


def second_step(optimizer, weight, gradient, mode="graph"):
    step = in_mode(mode, lambda: optimizer.apply([gradient], [weight]))
    optimizer.build([weight])
    step()
    with softgpu.counting() as counts:
        step()
    assert counts.our_launches > 0
    return counts.totals


# The passes of architecture.md with the formats of step.md: the bytes read and written.
BYTES_OF_A_WEIGHT = {
    "sgd": (fo.FusedSGD, {}, "float32", 8, 4),
    "adamw": (fo.FusedAdamW, {}, "float32", 16, 12),
    "clip": (fo.FusedAdamW, {"global_clipnorm": 1.0, "skip_nonfinite": True}, "float32", 20, 12),
    "stages": (fo.FusedAdamW, {"clipvalue": 1.0, "use_ema": True}, "float32", 20, 16),
    "lamb": (fo.FusedLAMB, {}, "float32", 28, 12),
    "bfloat16": (fo.FusedAdamW, {"state_dtype": "bfloat16"}, "float32", 12, 8),
    "int8": (fo.FusedAdamW, {"state_dtype": "int8"}, "float32", 10.125, 6.125),
    "remainder": (
        fo.FusedAdamW,
        {"state_dtype": "int8", "master_weights": "remainder"},
        "bfloat16",
        8.125,
        6.125,
    ),
}


@pytest.mark.sweep(12)
@pytest.mark.parametrize("mode", ["graph", "xla"])
@pytest.mark.parametrize("name", BYTES_OF_A_WEIGHT)
def test_a_step_moves_the_bytes_of_its_passes_and_no_more(name, mode):
    cls, options, dtype, *expected = BYTES_OF_A_WEIGHT[name]
    size = 2**17
    weight, gradient = keras.Variable(tf.ones(size), dtype=dtype), tf.ones(size, dtype)
    totals = second_step(cls(**options), weight, gradient, mode)
    copied = totals["device_to_device_bytes"]
    moved = [(totals[each] + copied) / size for each in ("bytes_read", "bytes_written")]
    # Each warp also reads the hyperparameters.
    assert expected[0] <= moved[0] < expected[0] + 0.5
    assert expected[1] <= moved[1] < expected[1] + 0.01


@pytest.mark.parametrize(
    "make", [fo.FusedSGD, lambda: fo.FusedAdam(lazy=True)], ids=["sgd", "lazy"]
)
def test_a_step_on_some_rows_does_not_grow_with_the_table(make):
    def instructions(rows):
        gradient = tf.IndexedSlices(tf.ones([5, 8]), tf.constant([3, 9, 3, 0, 40]), [rows, 8])
        return second_step(make(), keras.Variable(tf.ones([rows, 8])), gradient)["instructions"]

    assert instructions(2**20) < 1.1 * instructions(2**18)
