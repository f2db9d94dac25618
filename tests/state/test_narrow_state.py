"""`state_dtype` and `master_weights`. test_combinations.py has them beside every other feature."""

import json
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.devices import SECOND
from tests.helpers import (
    assert_close,
    assert_same_bits,
    in_mode,
    rows,
    small_model,
    snapshot,
    stepper,
)
from tf_fusedopt._backends import formats

SIZE = 4096
NARROW = ["bfloat16", "int8"]


def repeated(optimizer, weight, gradient_at, steps):
    optimizer.build([weight])

    def body(step):
        optimizer.apply([gradient_at(step)], [weight])
        return [step + 1]

    tf.function(lambda: tf.while_loop(lambda step: step < steps, body, [0]), autograph=False)()


def states_in(optimizer):
    lines = optimizer.summary(None).splitlines()
    return [re.split(r"\s{2,}", line)[3:5] for line in lines[2:-1]]


@pytest.mark.parametrize("state_dtype", NARROW)
def test_a_gradient_of_a_thousandth_of_its_neighbours_moves_as_far(state_dtype):
    scale = np.where(np.arange(SIZE) % 4 == 0, 1e-3, 1).astype("float32")
    moved = []
    for each in ("float32", state_dtype):
        weight = tf.Variable(tf.zeros(SIZE))
        optimizer = fo.FusedAdam(epsilon=1e-12, state_dtype=each, implementation="native")
        noise = lambda step: tf.random.stateless_normal([SIZE], [step, 0])  # noqa: E731
        repeated(optimizer, weight, lambda step: (1 + noise(step)) * scale, 2000)  # noqa: B023
        moved.append([np.mean(weight.numpy()[scale == one]) for one in np.unique(scale)])
    np.testing.assert_allclose(moved[1], moved[0], rtol=0.02)


@pytest.mark.parametrize("state_dtype", NARROW)
def test_a_second_moment_decays_at_its_true_pace(state_dtype):
    weight = tf.Variable(tf.zeros(SIZE))
    optimizer = fo.FusedAdam(state_dtype=state_dtype, implementation="native")
    optimizer.build([weight])
    optimizer.variables[-1].assign(np.ones(SIZE))
    repeated(optimizer, weight, lambda _: tf.zeros(SIZE), 3000)
    assert np.mean(optimizer.variables[-1]) == pytest.approx(0.999**3000, rel=0.03)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_weight_with_no_master_takes_steps_below_its_precision(dtype, implementation):
    weight = tf.Variable(tf.ones(SIZE, dtype))
    optimizer = fo.FusedSGD(1e-4, master_weights="none", implementation=implementation)
    repeated(optimizer, weight, lambda _: tf.ones(SIZE, dtype), 200)
    assert np.mean(np.float64(weight.numpy())) == pytest.approx(0.98, abs=1e-3)
    assert states_in(optimizer) == [["-", "0"]]


@pytest.mark.sweep(5)
def test_a_weight_and_its_remainder_are_the_whole_master(implementation, mode):
    results = []
    for master_weights in ("float32", "remainder"):
        random = np.random.default_rng(0)
        weight = tf.Variable(tf.constant(random.normal(size=99), tf.bfloat16))
        optimizer = fo.FusedAdam(master_weights=master_weights, implementation=implementation)
        step = stepper(optimizer, [weight], mode)
        for _ in range(5):
            step(random.normal(size=99))
        results.append(snapshot([weight], optimizer.variables))
    assert_same_bits(*results)
    assert np.any(results[1][-1] != np.float32(results[1][0]))


def test_a_remainder_follows_an_assignment_and_a_constraint(implementation):
    weight = tf.Variable(tf.ones(2, tf.bfloat16), constraint=lambda w: tf.minimum(w, [0.5, 9]))
    optimizer = fo.FusedSGD(2.0**-12, master_weights="remainder", implementation=implementation)
    step = stepper(optimizer, [weight])
    step([1, 1])
    assert optimizer.variables[-1].numpy().tolist() == [0.5, 1 - 2.0**-12]
    weight.assign([0, 0])  # With the negative remainder, its bits would be those of NaN.
    step([0, 0])
    assert_same_bits([weight, optimizer.variables[-1]], [np.zeros(2, "int16"), np.zeros(2, "f")])


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_an_element_that_is_not_finite_leaves_its_block_alone(bad, implementation):
    results = []
    for first in (0, bad):
        weight = tf.Variable(tf.zeros(SIZE))
        optimizer = fo.FusedAdam(state_dtype="int8", implementation=implementation)
        step = stepper(optimizer, [weight])
        for _ in range(2):
            step([first, *np.linspace(1, 2, SIZE - 1)])
        results.append(snapshot([weight, optimizer.variables[-1]]))
    assert np.isnan(results[1][1][0])
    if bad != 1e30:  # That one's first moment is finite, and does set its block's scale.
        assert_same_bits([results[1][0][1:]], [results[0][0][1:]])
    assert_same_bits([results[1][1][1:]], [results[0][1][1:]])


@pytest.mark.parametrize("signed", [True, False])
def test_stored_values_are_stored_again_exactly(signed):
    random, shape = np.random.default_rng(0), tf.TensorShape([20_000, 15])
    octaves = random.integers(-140, 110, (shape[0], 1)) + random.integers(0, 17, shape)
    values = np.float32(random.uniform(-signed, 1, shape) * 2.0**octaves)
    bits = tf.constant(random.integers(0, 2**32, shape), tf.uint32)
    once = formats.from_bytes(formats.to_bytes(tf.constant(values), signed, bits), signed, shape)
    assert np.isfinite(once).all()
    for again in (None, bits):
        twice = formats.from_bytes(formats.to_bytes(once, signed, again), signed, shape)
        assert_same_bits([twice], [once])


@pytest.mark.sweep(2)
@pytest.mark.parametrize(("state_dtype", "dtype"), [("bfloat16", "float16"), ("int8", "bfloat16")])
def test_both_paths_draw_the_same_random_bits(state_dtype, dtype, mode):
    """The arithmetic here is exact, so that only the rounding could differ."""
    results = []
    for implementation in ("native", "portable"):
        random = np.random.default_rng(0)
        weights = [tf.Variable(tf.zeros(shape, dtype)) for shape in (SIZE + 3, (SIZE, 2))]
        options = {"state_dtype": state_dtype, "master_weights": "none", "lazy": True}
        optimizer = fo.FusedSGD(0.5, 0.5, implementation=implementation, **options)
        step = stepper(optimizer, weights, mode)
        for _ in range(3):
            step(random.normal(size=SIZE + 3), rows([9, 4], random.normal(size=(2, 2))))
        results.append(snapshot(weights, optimizer.variables))
    assert_same_bits(*results)


def test_the_summary_shows_each_format_and_its_bytes():
    shapes = {"large": (64, 64), "small": (9,), "table": (64, 64), "embeddings": (64, 64)}
    variables = [
        keras.Variable(np.ones(shape), dtype="bfloat16", name=n) for n, shape in shapes.items()
    ]
    variables += [keras.Variable(np.ones(SIZE), dtype=each) for each in ("float16", "float64")]
    optimizer = fo.FusedAdam(state_dtype="int8", master_weights="remainder", lazy=True)
    optimizer.add_group(variables[4:], state_dtype="float32")
    optimizer.add_group(variables[4:], state_dtype="bfloat16")
    optimizer.add_group(variables[4:], learning_rate_scale=2)
    gradients = [tf.ones_like(each) for each in variables]
    gradients[2:4] = rows([0], np.ones((1, 64))), None
    optimizer.apply(gradients, variables)
    assert states_in(optimizer) == [
        ["int8, remainder master", "16,896"],
        ["float32, remainder master", "90"],
        *[["bfloat16, remainder master", "24,576"]] * 2,
        ["bfloat16, float32 master", "32,768"],
        ["float64", "65,536"],
    ]
    assert optimizer.summary(None).endswith("164,442 bytes, 8.03 per parameter")


def test_a_step_takes_only_the_narrow_arrays():
    weights = [tf.Variable(tf.ones(size, tf.bfloat16)) for size in (SIZE, 2**20)]
    optimizer = fo.FusedLAMB(state_dtype="int8", master_weights="remainder")
    step = tf.function(lambda: optimizer.apply(list(map(tf.ones_like, weights)), weights))
    graph = step.get_concrete_function().graph
    handles = (each for each in graph.external_captures if each.dtype == tf.resource)
    held = [each._handle_data.shape_and_type[0] for each in handles]
    large = {tf.as_dtype(v.dtype) for v in held if tf.TensorShape(v.shape).num_elements() >= SIZE}
    assert large == {tf.bfloat16, tf.uint8, tf.int16}
    outputs = (each for op in graph.get_operations() for each in op.outputs)
    assert all((t.shape.num_elements() or 0) < SIZE for t in outputs if t.dtype == tf.float32)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fo.FusedAdam(state_dtype="int4"), "one of 'float32', 'bfloat16', 'int8'"),
        (lambda: fo.FusedAdam(master_weights=None), "one of 'float32', 'remainder', 'none'"),
        (lambda: fo.FusedFtrl(state_dtype="int8"), "FusedFtrl .* one of 'float32', 'bfloat16'.$"),
        (lambda: fo.FusedAdafactor().add_group(var_names="x", state_dtype="int8"), "'bfloat16'.$"),
        (lambda: fo.FusedRMSprop(centered=True, state_dtype="bfloat16"), "one of 'float32'.$"),
    ],
)
def test_a_format_that_cannot_be_used_names_the_choices(make, message):
    with pytest.raises(ValueError, match=message):
        make().build([tf.Variable(1.0)])


def test_a_format_cannot_change_after_the_build():
    optimizer = fo.FusedAdam()
    step = stepper(optimizer, [tf.Variable(1.0)], "graph")
    step(1.0)
    with pytest.raises(ValueError, match="`state_dtype` cannot change"):
        optimizer.state_dtype = "int8"


@pytest.mark.parametrize(
    ("lazy", "is_tied", "state"),
    [
        (False, False, "int8"),
        (False, True, "int8"),
        (True, True, "int8"),
        (True, False, "bfloat16"),
    ],
)
def test_only_a_table_that_is_updated_lazily_takes_bfloat16(lazy, is_tied, state):
    table = keras.Variable(np.ones((64, 64)), dtype="float32", name="embeddings")
    optimizer = fo.FusedAdagrad(0.1, 0.25, state_dtype="int8", lazy=lazy)
    sparse = rows([0], np.ones((1, 64)))
    optimizer.apply([np.eye(64)[:, :1] * np.ones(64) if is_tied else sparse], [table])
    assert states_in(optimizer)[0][0] == state
    assert_close([optimizer.variables[2][:2]], [np.full((2, 64), [[1.25], [0.25]])])


def test_a_bfloat16_accumulator_keeps_what_is_below_its_precision(implementation):
    weight = tf.Variable(tf.zeros(SIZE))
    options = {"accumulator_dtype": "bfloat16", "accumulation_reduction": "sum"}
    inner = fo.FusedSGD(
        1.0, gradient_accumulation_steps=65, implementation=implementation, **options
    )
    step = stepper(inner, [weight], "graph")
    for gradient in [1.0] + [2**-10] * 64:
        step(np.full(SIZE, gradient))
    assert np.mean(weight) == pytest.approx(-1 - 2**-4, abs=2e-3)
    assert np.std(weight) < 0.03  # Micro-steps draw independently, which gives 0.02.
    assert states_in(inner) == [["bfloat16 accumulator", f"{2 * SIZE:,}"]]


@pytest.mark.sweep(1)
def test_a_bfloat16_accumulator_takes_a_fused_regularizer(implementation):
    model = small_model(keras.regularizers.L1L2(0.1, 0.3))
    options = {"accumulator_dtype": "bfloat16", "implementation": implementation}
    model.compile(fo.FusedSGD(gradient_accumulation_steps=2, **options), "mse")
    model.train_on_batch(np.zeros((1, 6)), np.zeros((1, 2)))
    kernel = model.weights[0].numpy()
    assert "fused" in model.optimizer.summary(None)
    assert_close([model.optimizer.variables[2]], [0.1 * np.sign(kernel) + 0.6 * kernel], 2**-7)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_both_paths_round_an_accumulator_alike(dtype, mode):
    def accumulated(implementation):
        weights = [keras.Variable(np.zeros((30, 7)), dtype=dtype) for _ in range(2)]
        options = {"gradient_accumulation_steps": 3, "implementation": implementation}
        optimizer = fo.DistributedFusedLAMB(use_master_acc_grad=False, **options)
        assert optimizer.accumulator_dtype == "bfloat16"
        step = stepper(optimizer, weights, mode)
        for values in np.random.default_rng(0).normal(size=(2, 30, 7)):
            step(values, rows([4, 1], values[:2]))
        return snapshot(optimizer.variables[2:4])

    assert_same_bits(accumulated("native"), accumulated("portable"))


@pytest.mark.parametrize("lazy", [False, True])
def test_a_gradient_that_turns_sparse_later(lazy):
    weights = [tf.Variable(tf.ones((64, 64))) for _ in range(2)]
    optimizers = [fo.FusedAdam(state_dtype="int8", lazy=lazy) for _ in weights]
    steps = [stepper(optimizer, [w]) for optimizer, w in zip(optimizers, weights, strict=True)]
    for step in steps:
        step(np.ones((64, 64)))
    if lazy:
        with pytest.raises(ValueError, match=r"add_group\(.*state_dtype='bfloat16'"):
            steps[0](rows([0], np.ones((1, 64))))
    else:
        steps[0](rows([0], np.ones((1, 64))))
        steps[1](np.eye(64)[:, :1] * np.ones(64))
    assert_same_bits(
        *(snapshot([w], o.variables) for w, o in zip(weights, optimizers, strict=True))
    )


class Tables(keras.Model):
    """The table's name does not tell that it is one."""

    def __init__(self, **options):
        super().__init__(**options)
        self.table = self.add_weight((64, 64), name="table")
        self.kernel = self.add_weight((64, 64), dtype="bfloat16", name="kernel")
        self.built = True

    def train(self, steps):
        for step in steps:
            values = np.random.default_rng(step).normal(size=(64, 64))
            gradients = [rows([1, step], values[:2]), tf.constant(values, tf.float32)]
            self.optimizer.apply(gradients, self.weights)
        return snapshot(self.weights, self.optimizer.variables)


def tables(cls=fo.FusedAdam, **options):
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    model = Tables()
    model.compile(cls(**options))
    return model


def copied_by(route, source, target, folder):
    if route == "keras":
        source.save(folder / "saved.keras")
        return keras.saving.load_model(folder / "saved.keras", {"Tables": Tables})
    target.optimizer.build(target.weights)
    if route == "weights":
        source.save_weights(folder / "saved.weights.h5")
        target.load_weights(folder / "saved.weights.h5")
    elif route == "checkpoint":
        path = tf.train.Checkpoint(m=source, o=source.optimizer).write(str(folder / "saved"))
        tf.train.Checkpoint(m=target, o=target.optimizer).read(path).expect_partial()
    elif route == "tree":
        target.set_state_tree(source.get_state_tree())
    else:
        target.set_weights(source.get_weights())
        target.optimizer.set_weights(snapshot(source.optimizer.variables))
    return target


@pytest.mark.sweep(3)
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("route", ["keras", "weights", "checkpoint", "tree", "list"])
def test_a_table_resumes_exactly_though_it_is_loaded_before_it_is_known_as_one(route, tmp_path):
    options = {"state_dtype": "int8", "master_weights": "remainder", "lazy": True}
    source = tables(**options)
    source.train(range(3))
    target = copied_by(route, source, tables(**options), tmp_path)
    assert_same_bits(target.train(range(3, 6)), source.train(range(3, 6)))


@pytest.mark.sweep(4)
@pytest.mark.parametrize("route", ["keras", "weights", "checkpoint", "tree", "list"])
def test_a_bfloat16_accumulator_resumes_exactly(route, tmp_path):
    options = {"accumulator_dtype": "bfloat16", "gradient_accumulation_steps": 3}
    source = tables(**options)
    source.train(range(2))
    target = copied_by(route, source, tables(**options), tmp_path)
    assert_same_bits(target.train(range(2, 4)), source.train(range(2, 4)))


@pytest.mark.sweep(5)
@pytest.mark.parametrize("route", ["weights", "checkpoint"])
@pytest.mark.parametrize(
    ("saved", "loaded", "precision"),
    [
        (("float32", "float32"), ("int8", "remainder"), 2**-4),
        (("float32", "none"), ("bfloat16", "float32"), 2**-8),
        (("int8", "remainder"), ("float32", "float32"), 0),
        (("int8", "float32"), ("bfloat16", "none"), 0),
    ],
)
def test_state_loads_into_another_format(saved, loaded, precision, route, tmp_path):
    source, target = (tables(state_dtype=s, master_weights=m) for s, m in (saved, loaded))
    source.train(range(3))
    copied_by(route, source, target, tmp_path)
    assert int(target.optimizer.iterations) == 3
    pairs = list(zip(target.optimizer.variables, source.optimizer.variables, strict=False))
    for ours, theirs in pairs[2:6]:
        np.testing.assert_allclose(ours, theirs, precision, precision * 2**-12 * np.max(theirs))
    assert_same_bits(*zip(*pairs[:2], *pairs[6:], strict=True))


def test_stock_state_loads_into_eight_bits(tmp_path):
    source, target = tables(keras.optimizers.Adagrad), tables(fo.FusedAdagrad, state_dtype="int8")
    source.optimizer.apply([tf.ones((64, 64)), tf.ones((64, 64), tf.bfloat16)], source.weights)
    copied_by("weights", source, target, tmp_path)
    assert_close(target.optimizer.variables[2:3], [np.full((64, 64), 1.125)])  # Nearest to 1.1


def test_replicas_stay_alike_and_load_alike(mirrored):
    with mirrored.scope():
        weights = [tf.Variable(tf.ones((64, 64), tf.bfloat16)) for _ in range(2)]
        optimizer = fo.FusedAdagrad(state_dtype="int8", master_weights="remainder", lazy=True)
        optimizer.build(weights)
    optimizer.set_weights([each * 3 for each in snapshot(optimizer.variables)])

    def step():
        optimizer.apply([tf.random.normal((64, 64)), rows([2], np.ones((1, 64)))], weights)

    in_mode("graph", lambda: mirrored.run(step))()
    first, second = (
        [b.slots["square_sum"] for b in r.parameters] for r in optimizer._engine.state.replicas
    )
    assert_same_bits(first, second)
    assert second[1].device.endswith(SECOND)
    assert [np.min(each) for each in second] == pytest.approx([0.3, 0.3], abs=0.02)
    assert [state.partition(",")[0] for state, _ in states_in(optimizer)] == ["int8", "bfloat16"]


def test_a_saved_model_refuses_a_narrow_step(tmp_path):
    module = tf.Module()
    module.weight = tf.Variable(tf.ones(SIZE))
    module.optimizer = fo.FusedAdam(state_dtype="int8", implementation="portable")
    module.optimizer.build([module.weight])
    step = lambda: module.optimizer.apply([tf.sin(module.weight * 9)])  # noqa: E731
    module.step = tf.function(step, input_signature=[])
    with pytest.raises(ValueError, match="with float32 state"):
        tf.saved_model.save(module, str(tmp_path))


@pytest.mark.parametrize("spelling", [np.dtype("int8"), np.int8, tf.int8, np.str_("int8")])
def test_a_format_may_be_spelt_as_a_dtype(spelling):
    optimizer = fo.FusedAdam(state_dtype=spelling)
    optimizer.add_group(var_names="bias", state_dtype=spelling)
    config = json.loads(json.dumps(optimizer.get_config()))
    assert config["state_dtype"] == config["groups"][0]["state_dtype"] == "int8"


@pytest.mark.parametrize("rounded", ["weight", "bfloat16", "int8"])
def test_rounding_errors_do_not_correlate_at_any_distance(rounded):
    """All elements take the same steps, so they differ only by their rounding."""
    size, is_weight = 1 << 15, rounded == "weight"
    weight = tf.Variable(tf.ones(size, tf.bfloat16 if is_weight else tf.float32))
    options = {"master_weights": "none"} if is_weight else {"state_dtype": rounded}
    optimizer = fo.FusedSGD(1e-3, 0.0 if is_weight else 0.999, implementation="native", **options)
    step = stepper(optimizer, [weight], "graph")
    for _ in range(300):
        step(tf.ones(size))
    errors = np.float64((weight if is_weight else optimizer.variables[2]).numpy())
    power = np.abs(np.fft.rfft(errors - errors.mean(), 2 * size)) ** 2
    correlations = np.fft.irfft(power)[: size // 2] / (size - np.arange(size // 2))
    assert np.abs(correlations[1:] / correlations[0]).max() < 0.15
