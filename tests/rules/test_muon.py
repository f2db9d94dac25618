"""`fo.Muon`'s step. test_combinations.py has it with every feature."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests import oracle
from tests.helpers import (
    assert_close,
    assert_same_bits,
    copies,
    kept_operations,
    native_in_each_mode_and_portable,
    normal,
    on_replicas,
    run_code,
    stepper,
)
from tests.own_rules import RowScaled
from tf_fusedopt._optimizers import newton_schulz
from tf_fusedopt._state import owners
from tf_fusedopt._step import matrices

# Each shape with its fan-in axes. Some share a stack, with and without a transposition.
VIEWS = [
    ((12, 12), (0,)),
    ((12, 3, 4), (0,)),
    ((3, 4, 12), (0, 1)),
    ((3, 12, 4), (1,)),
    ((3, 12, 4), (1,)),
    ((2, 2, 5, 9), (0, 1, 3)),
    ((7, 33), (0,)),
    ((33, 7), (1,)),
]


def with_views(optimizer):
    variables = [keras.Variable(normal(shape, i)) for i, (shape, _) in enumerate(VIEWS)]
    for variable, (_, axes) in zip(variables, VIEWS, strict=True):
        optimizer.add_group([variable], fan_in_axes=axes)
    return variables


def beside_the_oracle(optimizer, mode, rule, **options):
    """Returns our change of each weight in three steps, and the oracle's."""
    variables = with_views(optimizer)
    start = [variable.numpy() for variable in variables]
    weights = [
        oracle.Weight(value, orthogonalized=True, fan_in_axes=axes)
        for value, (_, axes) in zip(start, VIEWS, strict=True)
    ]
    expected = oracle.Oracle(rule, weights, 0.125, **options)
    step = stepper(optimizer, variables, mode)
    for number in range(3):
        gradients = [normal(value.shape, [number, i]) for i, value in enumerate(start)]
        step(*gradients)
        expected.apply(gradients)
    ends = [variable.numpy() for variable in variables], [weight.value for weight in weights]
    return [[end - value for end, value in zip(own, start, strict=True)] for own in ends]


def errors(actual, expected):
    return [
        np.linalg.norm(a - e) / np.linalg.norm(e) for a, e in zip(actual, expected, strict=True)
    ]


DEFAULTS = {"momentum": 0.9, "nesterov": True, "weight_decay": 0.004}


@pytest.mark.sweep(2)
@native_in_each_mode_and_portable
@pytest.mark.parametrize(
    "options", [{}, {"nesterov": False, "ns_steps": 8}], ids=["usual", "other"]
)
def test_every_view_matches_the_oracle(implementation, mode, options, monkeypatch):
    monkeypatch.setattr(matrices, "BUCKET_ELEMENTS", 500)
    optimizer = fo.Muon(0.125, ns_dtype="float32", implementation=implementation, **options)
    # The iteration multiplies the rounding of the least singular values by up to 1,000.
    assert (
        max(errors(*beside_the_oracle(optimizer, mode, "layer_muon", **DEFAULTS | options))) < 1e-4
    )


@pytest.mark.sweep("auto-graph")
@pytest.mark.parametrize("mode", ["graph", "xla"])
@pytest.mark.parametrize("dtype", ["auto", "float16", "bfloat16"])
def test_16_bits_stay_near_the_oracle(dtype, mode):
    optimizer = fo.Muon(0.125, ns_dtype=dtype, implementation="native")
    error = max(errors(*beside_the_oracle(optimizer, mode, "layer_muon", **DEFAULTS)))
    # The step itself is float16, whichever dtype the products have.
    assert 1e-4 < error < (0.02 if dtype == "float16" else 0.05)


@pytest.mark.sweep("graph-auto")
@pytest.mark.parametrize("implementation", ["auto", "portable"])
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_a_users_formula_sees_one_matrix_at_a_time(mode, implementation):
    optimizer = RowScaled(0.125, implementation=implementation)
    assert max(errors(*beside_the_oracle(optimizer, mode, "row_scaled", rho=0.8))) < 1e-5


@pytest.mark.long
@pytest.mark.parametrize("nesterov", [True, False])
def test_it_matches_pytorch_at_equal_settings(nesterov):
    """PyTorch iterates in bfloat16, so it is as far from the exact step as from ours."""
    code = f"""
        import numpy as np, tensorflow as tf, torch
        import tf_fusedopt as fo

        random, shapes = np.random.default_rng(0), [(64, 64), (48, 192), (192, 48)]
        start = [np.float32(random.normal(size=shape)) for shape in shapes]
        common = dict(weight_decay=0.1, momentum=0.95, nesterov={nesterov}, ns_steps=5,
                      ns_coefficients=(3.4445, -4.7750, 2.0315))
        theirs = [torch.tensor(value) for value in start]
        muon = torch.optim.Muon(theirs, 0.05, adjust_lr_fn="match_rms_adamw", **common)
        ours = {{
            fo.Muon(0.05, ns_dtype=dtype, implementation="native", **common):
            list(map(tf.Variable, start)) for dtype in ("float32", "auto")
        }}
        for _ in range(5):
            gradients = [np.float32(random.normal(size=shape)) for shape in shapes]
            for tensor, gradient in zip(theirs, gradients):
                tensor.grad = torch.tensor(gradient)
            muon.step()
            for optimizer, variables in ours.items():
                optimizer.apply(list(map(tf.constant, gradients)), variables)
        for variables in ours.values():
            for variable, tensor, value in zip(variables, theirs, start):
                step = tensor.numpy() - value * (1 - 0.05 * 0.1) ** 5
                print(np.linalg.norm(variable.numpy() - tensor.numpy()) / np.linalg.norm(step))
    """
    differences = list(map(float, run_code(code).split()))
    assert len(differences) == 6
    assert max(differences) < 0.02


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 5, 6, 9])
def test_any_number_of_steps_brings_the_large_singular_values_near_1(steps):
    values = np.geomspace({1: 0.4, 2: 0.1, 3: 0.03, 4: 0.007}.get(steps, 0.002), 1, 1000)
    for a, b, c in newton_schulz.polar_express(steps):
        values = a * values + b * values**3 + c * values**5
    assert np.all(np.abs(values - 1) < (0.15 if steps <= 5 else 0.01))


def hard_matrices(rows, columns):
    """Rounding harms most where few singular values hold the norm."""
    random = np.random.default_rng(0)
    left, right = random.normal(size=(100, rows, 1)), random.normal(size=(100, 1, columns))
    dense = random.normal(size=(100, rows, columns))
    diagonal = np.exp(3 * left) * np.eye(rows, columns)
    steep = np.exp(2 * left) * (dense + 30 * random.normal(size=left.shape) * right)
    constant = np.ones_like(dense) * random.uniform(size=(100, 1, 1))
    return np.float32(np.concatenate([left * right, diagonal, steep, constant, 0 * dense[:1]]))


@pytest.mark.sweep(3)
@pytest.mark.parametrize("steps", [3, 5, 8])
@pytest.mark.parametrize("shape", [(4, 16), (24, 96), (20, 20)], ids=str)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_rounding_never_makes_the_iteration_diverge(dtype, shape, steps):
    stack, coefficients = tf.constant(hard_matrices(*shape)), newton_schulz.polar_express(steps)
    precision = newton_schulz.Precision(tf.as_dtype(dtype), on_gram=True)
    result = newton_schulz.newton_schulz(stack, coefficients, precision=precision)
    largest = np.linalg.norm(np.float64(result), 2, axis=(1, 2))
    assert 0.8 < largest[:-1].min() <= largest.max() < 1.2
    assert largest[-1] == 0


def multiplications(function, *arguments):
    """Those of the matrix products that the traced function keeps, by device."""
    graph, totals = function.get_concrete_function(*arguments).graph, {}

    def count(operation):
        if "MatMul" in operation.type:
            result, (left, _) = operation.outputs[0].shape, operation.inputs
            return result.num_elements() * left.shape.num_elements() // np.prod(result[:-1])
        if operation.type == "PartitionedCall":
            called = graph._get_function(operation.get_attr("f").name).graph
            return sum(map(count, kept_operations(called)))
        return 0

    for operation in kept_operations(graph):
        totals[operation.device] = totals.get(operation.device, 0) + count(operation)
    return sorted(filter(None, totals.values()))


@pytest.mark.sweep("Muon-False-native")
@pytest.mark.parametrize("implementation", ["native", "portable"])
@pytest.mark.parametrize(
    ("cls", "shard_state"), [(fo.Muon, False), (fo.Muon, True), (fo.FusedMuon, True)]
)
def test_each_of_two_replicas_does_half_of_the_products(cls, implementation, shard_state, mirrored):
    shapes = [(8, 8)] * 8 + [(8, 32), (32, 8)] * 2 + [(8,)]

    def traced(strategy, **options):
        with strategy.scope():
            variables = [keras.Variable(normal(shape, 0)) for shape in shapes]
            optimizer = cls(0.125, implementation=implementation, **options)
        step = tf.function(lambda given: strategy.run(optimizer.apply, (given, variables)))
        return step, variables

    gradients = [[tf.constant(normal(s, [r, i])) for i, s in enumerate(shapes)] for r in (0, 1)]
    alone, _ = traced(tf.distribute.get_strategy())
    step, variables = traced(mirrored, shard_state=shard_state)
    given = [on_replicas(mirrored, pair) for pair in zip(*gradients, strict=True)]
    (total,) = multiplications(alone, gradients[0])
    assert multiplications(step, given) == [total // 2] * 2
    step(given)
    assert_same_bits(*zip(*map(copies, variables), strict=True))


@pytest.mark.parametrize("replicas", [1, 2, 3, 8])
def test_owners_share_a_transformers_work_evenly_in_bounded_buckets(replicas):
    sizes = [1, 1, 1, 1, 4, 4] * 12
    buckets = owners.deal(
        (owners.Work(i, size, size) for i, size in enumerate(sizes)), replicas, 32
    )
    assert sorted(i for bucket in buckets for owned in bucket for i in owned) == list(range(72))
    loads = np.array([[sum(sizes[i] for i in owned) for owned in bucket] for bucket in buckets])
    assert loads.sum(0).tolist() == [144 // replicas] * replicas
    assert loads.sum(1).max() <= 32


def test_float64_and_an_odd_size_cross_between_replicas(mirrored):
    def trained(strategy, gradient):
        with strategy.scope():
            weights = [tf.Variable(tf.ones((5, 7), dtype)) for dtype in ("float64", "float32") * 2]
            optimizer = fo.Muon(0.125, ns_dtype="float16")
        strategy.run(optimizer.apply, ([tf.cast(gradient, w.dtype) for w in weights], weights))
        return [copies(weight)[-1] for weight in weights]

    gradient = normal((5, 7), 0)
    assert_close(trained(mirrored, gradient), trained(tf.distribute.get_strategy(), 2 * gradient))


def test_its_name_stays_keras_own():
    config = keras.optimizers.serialize(fo.Muon(ns_coefficients=[3, -4, 2]))
    assert keras.optimizers.deserialize(config).ns_coefficients == (3, -4, 2)
    stock = keras.optimizers.deserialize(keras.optimizers.serialize(keras.optimizers.Muon()))
    assert type(stock) is keras.optimizers.Muon


@pytest.mark.parametrize(
    "options",
    [{"ns_coefficients": (1, 2)}, {"ns_coefficients": "keras"}, {"ns_dtype": "int8"}],
    ids=str,
)
def test_a_bad_argument_is_refused(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}` must be"):
        fo.Muon(**options)


def test_a_traced_step_refuses_other_coefficients():
    optimizer = fo.Muon()
    stepper(optimizer, [tf.Variable(tf.ones((4, 4)))], "graph")(np.eye(4))
    with pytest.raises(ValueError, match="already traced"):
        optimizer.ns_coefficients = 3, -4, 2


def test_a_subclass_cannot_change_the_formula():
    class Changed(fo.Muon):
        defaults = {"momentum": 0.5}

    with pytest.raises(TypeError, match="Changed defines `defaults`"):
        Changed()
