"""A user's rule on whole tensors. test_combinations.py has two with every feature."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from examples.cautious_adam import CautiousAdamW
from examples.soap import SOAP
from tests.helpers import assert_close, assert_same_bits, normal, snapshot, stepper
from tests.own_rules import RowScaled
from tests.resuming import scope_of


def test_cautious_adamw_follows_its_papers_algorithm_2(mode):
    w = np.float64(normal((5, 6), 0))
    variable, m, v = tf.Variable(np.float32(w)), 0, 0
    step = stepper(CautiousAdamW(0.125), [variable], mode)
    for t in range(1, 6):
        g = np.float64(normal(w.shape, t))
        step(g)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        u = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        mask = u * g > 0
        w = w - 0.125 * w.size / (mask.sum() + 1) * mask * u
    assert not mask.all()
    assert_close([variable], [w])


def soap(w, gradients, rate, frequency, beta=0.95):
    """Algorithms 3 and 4. As in the authors' code, the first gradient only gives the bases."""
    first, *later = gradients
    left, right, m, v = (1 - beta) * first @ first.T, (1 - beta) * first.T @ first, 0, 0
    q_left, q_right = (np.linalg.eigh(side)[1][:, ::-1] for side in (left, right))
    for t, g in enumerate(later, 1):
        m = beta * m + (1 - beta) * g
        v = beta * v + (1 - beta) * (q_left.T @ g @ q_right) ** 2
        n = q_left.T @ m @ q_right / (1 - beta**t) / (np.sqrt(v / (1 - beta**t)) + 1e-8)
        w = w - rate * q_left @ n @ q_right.T
        left, right = beta * left + (1 - beta) * g @ g.T, beta * right + (1 - beta) * g.T @ g
        if t % frequency == 0:
            q_left, q_right = np.linalg.qr(left @ q_left)[0], np.linalg.qr(right @ q_right)[0]
    return w


@pytest.mark.sweep("graph")
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_soap_follows_its_papers_algorithm(mode):
    """With sides that differ by 1 at most, each basis is unique but for its signs."""
    shapes = [(5, 6), (5, 6), (4, 4)]
    start = [np.float64(normal(shape, i)) for i, shape in enumerate(shapes)]
    gradients = [[np.float64(normal(s, [t, i])) for i, s in enumerate(shapes)] for t in range(8)]
    variables = list(map(tf.Variable, start))
    step = stepper(SOAP(0.125, frequency=3), variables, mode)
    for own in gradients:
        step(*map(tf.constant, own))
    by_variable = zip(start, zip(*gradients, strict=True), strict=True)
    assert_close(variables, [soap(w, own, 0.125, 3) for w, own in by_variable], 1e-6)


@keras.saving.register_keras_serializable("tests")
class Anchored(fo.TensorOptimizer):
    """It keeps each weight's first norm, and pulls it towards a slow copy."""

    slots = {
        "norm": fo.Slot(shape=lambda shape: (), initial=tf.norm),
        "slow": fo.Slot(holds_weight=True),
        "sum": fo.Slot(),
    }

    @staticmethod
    def formula(step):
        slots = step.slots
        slots["norm"], slots["sum"] = slots["norm"], slots["sum"] + step.gradient
        slots["slow"] = (slots["slow"] + step.weight) / 2
        w = slots["slow"] - step.rate * slots["sum"]
        return w * slots["norm"] / tf.norm(w)


def test_a_slot_starts_from_the_weight_of_the_first_step(mode):
    early, late = tf.Variable([1.0, 1.0]), tf.Variable([6.0, 8.0])
    optimizer = Anchored(0.5)
    optimizer.build([early, late])
    early.assign([3.0, 4.0])
    stepper(optimizer, [early], mode)([1, 2])
    stepper(optimizer, [early, late], mode)([1, 2], [3, 1])
    assert_close([tf.norm(early), tf.norm(late)], [5, 10])


def test_a_slot_that_holds_the_weight_keeps_its_precision():
    weight, optimizer = tf.Variable(normal((64, 64), 0)), Anchored(1e-6, state_dtype="int8")
    start = weight.numpy()
    stepper(optimizer, [weight])(normal((64, 64), 1))
    assert 0 < np.abs(weight - start).max() < 1e-5


def model_of(cls, strategy, **options):
    with scope_of(strategy):
        keras.utils.set_random_seed(0)
        hidden = [keras.layers.Dense(size, dtype="bfloat16") for size in (70, 61, 70)]
        model = keras.Sequential([keras.Input((61,)), *hidden, keras.layers.Dense(2)])
        model.compile(cls(0.01, master_weights="remainder", **options))
        model.optimizer.build(model.weights)
    return model


def train(model, strategy, steps):
    """Returns the weights. The replicas' gradients add up to those of one."""
    strategy = strategy or tf.distribute.get_strategy()
    for step in steps:
        values = [normal(weight.shape, step) for weight in model.weights]
        gradients = [tf.constant(value / strategy.num_replicas_in_sync) for value in values]
        strategy.run(model.optimizer.apply, (gradients, model.weights))
    return snapshot(model.weights)


@pytest.mark.sweep(4)
@pytest.mark.parametrize("way", ["weights", "checkpoint"])
@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("move", ["shards_to_shards", "shards_to_one", "one_to_shards"])
@pytest.mark.parametrize("cls", [Anchored, RowScaled, fo.Muon])
def test_owned_state_resumes_on_any_number_of_replicas(
    cls, move, state_dtype, way, mirrored, tmp_path
):
    before, after = (mirrored if side == "shards" else None for side in move.split("_to_"))
    saved, loaded = (
        model_of(cls, strategy, shard_state=bool(strategy), state_dtype=state_dtype)
        for strategy in (before, after)
    )
    train(saved, before, range(2))
    if way == "weights":
        saved.save_weights(tmp_path / "model.weights.h5")
        loaded.load_weights(tmp_path / "model.weights.h5")
    else:
        tf.train.Checkpoint(loaded).restore(tf.train.Checkpoint(saved).save(tmp_path / "model"))

    def whole_state(model):
        """That of the variables whose rule needs them whole, from whichever replica has it."""
        tensors = model.optimizer._engine.state.tensors.values()
        return [
            max(snapshot(tensor.copies), key=np.size)
            for tensor in tensors
            if tensor.spec.is_never_cut
        ]

    assert len(whole_state(saved)) >= 6
    assert_same_bits(whole_state(loaded), whole_state(saved))
    ends = train(loaded, after, [2]), train(saved, before, [2])
    assert_close(*ends, tolerance=0 if before is after else 2**-7)


def test_only_the_owner_holds_a_matrixs_state(mirrored):
    optimizer = model_of(fo.Muon, mirrored, shard_state=True).optimizer
    sizes = [
        [replica.shards[index].slots["momentum"].shape.num_elements() for index in (0, 2, 4)]
        for replica in optimizer._engine.state.replicas
    ]
    assert sizes == [[4270, 0, 4270], [0, 4270, 0]]
    assert optimizer.summary(None).count("dense, to its owner") == 3


def declared(base, formula, **slots):
    return type("Mine", (base,), {"slots": slots, "formula": staticmethod(formula)})


def test_a_slot_of_the_wrong_shape_is_refused_before_any_step():
    def formula(step):
        step.slots["rows"] = tf.reduce_sum(step.gradient, 0)
        return step.weight

    optimizer = declared(fo.TensorOptimizer, formula, rows=fo.Slot(shape=lambda s: s[:1]))()
    with pytest.raises(ValueError, match=r"slot 'rows' must have the shape \(2,\)"):
        optimizer.build([tf.Variable(tf.ones((2, 3)))])
    assert not optimizer.built


def test_what_does_not_fit_the_kind_of_rule_is_refused():
    scalar = fo.Slot(shape=lambda shape: ())
    with pytest.raises(TypeError, match="only a subclass of `TensorOptimizer` can"):
        declared(fo.ElementwiseOptimizer, lambda step: step.weight, v=scalar)()
    with pytest.raises(ValueError, match="`shape` must be a function"):
        fo.Slot(shape=(3,))
    with pytest.raises(ValueError, match="Leave out `shape` and `initial`"):
        fo.Slot(holds_weight=True, initial=tf.norm)
    with pytest.raises(ValueError, match="lazy"):
        CautiousAdamW(lazy=True)
    noisy = declared(fo.TensorOptimizer, lambda step: step.weight + tf.random.normal([]))
    with pytest.raises(ValueError, match="random numbers"):
        noisy().build([tf.Variable(1.0)])
