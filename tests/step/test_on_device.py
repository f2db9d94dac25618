"""A step stays on a GPU. tests/horovod has the same for real ranks."""

import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.gpu_placement import place
from tests.on_device import FEATURES, OPTIMIZERS, placement_of
from tests.scenario import Scenario, Spec

pytestmark = pytest.mark.usefixtures("as_on_a_gpu")
WARM_UP = {"sparsity": (0.5, 0.75, 0.9), "rampup_begin_step": 1, "rampup_steps": 3}


def maker(cls, feature, implementation, **more):
    options = {**FEATURES[feature], "implementation": implementation, **more}
    if feature in ("window", "value") and "lazy" in cls._ARGUMENTS:
        options["lazy"] = True
    return lambda: cls(**options | ({"min_size": 5} if cls is fo.DGCMomentum else {}))


@pytest.fixture(scope="module")
def gpus():
    return tf.distribute.MirroredStrategy(["CPU:1", "CPU:2"])


def test_the_walk_sees_copies_and_missing_kernels():
    marks = tf.Variable([False, False])

    @tf.function(autograph=False)
    def step(x, rows):
        tf.cond(
            x[0] > 0, lambda: marks.scatter_update(tf.IndexedSlices([True], rows)), lambda: marks
        )
        return tf.zeros(tf.cast(x, tf.int64)), tf.unique(x).y, tf.strings.as_string(x)

    found = place(step.get_concrete_function(tf.ones(1), tf.constant([0], tf.int64)).graph)
    assert {"Greater to If", "Cast to Fill", "Placeholder to AsString"} <= set(found.copied)
    assert ("AsString", ["float32"]) in found.without_kernel
    assert "Placeholder to ResourceScatterUpdate" in found.copied
    assert found.waiting == ["Unique"]


# The stages do not know the rule, so one rule takes them all on the slower path.
@pytest.mark.parametrize(
    ("cls", "feature", "implementation"),
    [
        (cls, feature, implementation)
        for cls in OPTIMIZERS
        for feature in FEATURES
        for implementation in ("native", "portable")
        if implementation == "native"
        or feature == "global"
        or cls in (fo.FusedAdam, fo.DGCMomentum, fo.DistributedFusedLAMB)
    ],
)
def test_one_device_copies_nothing(cls, feature, implementation):
    placement = placement_of(maker(cls, feature, implementation), sparse=True)
    # Even alone, these two run their exchange in a branch.
    branches = feature == "window" and cls in (fo.DGCMomentum, fo.DistributedFusedLAMB)
    assert placement.copied == ["Cast to Case"] * branches, placement.copied
    assert placement.on_host == placement.waiting == [], placement


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("cls", [fo.FusedAdam, fo.DGCMomentum, fo.DistributedFusedLAMB])
def test_replicas_do_not_go_through_the_host(cls, feature, gpus):
    more = WARM_UP if cls is fo.DGCMomentum and feature == "window" else {}
    sparse = feature in ("window", "value")
    placement = placement_of(maker(cls, feature, "native", **more), sparse, gpus)
    checks = 2 * (cls is fo.DGCMomentum)  # One on each GPU.
    assert len(placement.copied) == checks + (feature == "window"), placement.copied
    assert placement.on_host == []
    assert sparse or placement.waiting == [], placement


@pytest.mark.parametrize("lazy", [False, True])
def test_the_portable_path_is_right_without_its_branches(lazy):
    options = {"gradient_accumulation_steps": 2, "global_clipnorm": 1.0, "skip_nonfinite": True}
    specs = [Spec((5, 3)), Spec((9, 2), "bfloat16", sparse=True), Spec((3,), missing=(0, 1))]
    options |= {"use_ema": True, "ema_overwrite_frequency": 2, "weight_decay": 0.1, "lazy": lazy}
    Scenario("adam", specs, options, "portable", overflows=(2,), steps=9).check()


@pytest.mark.parametrize("master_weights", ["remainder", "none"])
@pytest.mark.parametrize(
    ("cls", "implementation"),
    [(fo.FusedAdam, "portable"), (fo.FusedMuon, "native"), (fo.DGCMomentum, "portable")],
)
def test_narrow_state_stays_on_the_device(cls, implementation, master_weights, monkeypatch):
    monkeypatch.setattr("tf_fusedopt._state.precision.MIN_ELEMENTS_IN_BYTES", 1)
    formats = {"state_dtype": "int8", "master_weights": master_weights}
    placement = placement_of(maker(cls, "value", implementation, **formats), sparse=True)
    assert placement.copied == placement.on_host == placement.waiting == [], placement
