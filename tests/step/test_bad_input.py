"""Bad input is refused by name, before anything is written."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import assert_close, assert_same_bits, rows, snapshot, stepper


@pytest.mark.parametrize(
    ("cls", "name", "value"),
    [
        (fo.FusedAdam, "beta_1", 1.5),
        (fo.FusedAdam, "beta_2", 1),
        (fo.FusedLAMB, "epsilon", -1e-7),
        (fo.FusedAdam, "amsgrad", "no"),
        (fo.FusedAdamW, "weight_decay", None),
        (fo.FusedLARS, "trust_coefficient", 0),
        (fo.FusedLARS, "momentum", np.nan),
        (fo.FusedLARS, "lazy", True),
        (fo.FusedLion, "beta_2", 1.5),
        (fo.FusedRMSprop, "epsilon", 0),
        (fo.FusedSGD, "learning_rate", -0.1),
        (fo.FusedSGD, "learning_rate", "0.1"),
        (fo.FusedSGD, "learning_rate", np.inf),
        (fo.FusedSGD, "weight_decay", -1),
        (fo.FusedSGD, "clipnorm", -1),
        (fo.FusedSGD, "loss_scale_factor", 0),
        (fo.FusedSGD, "ema_momentum", 2),
        (fo.FusedSGD, "ema_overwrite_frequency", 1.5),
        (fo.FusedSGD, "gradient_accumulation_steps", 2.5),
        (fo.FusedSGD, "accumulation_reduction", "max"),
        (fo.FusedSGD, "implementation", "fast"),
        (fo.FusedSGD, "regularizer", 0.01),
        (fo.FusedSGD, "regularizer", keras.regularizers.OrthogonalRegularizer()),
        (fo.FusedSGD, "momentun", 0.9),
    ],
)
def test_a_bad_argument_is_named(cls, name, value):
    with pytest.raises(ValueError, match=name):
        cls(**{name: value})


@pytest.mark.parametrize("rate", [1, np.float32(1), np.int64(1), np.array(1.0)])
def test_integer_and_numpy_arguments_are_accepted(rate):
    weight, optimizer = tf.Variable(0.0), fo.FusedSGD(rate, momentum=0, clipvalue=rate * 2)
    stepper(optimizer, [weight])(3.0)
    assert float(weight) == -2
    assert fo.FusedSGD.from_config(optimizer.get_config()).clipvalue == 2


def test_a_negative_rate_cannot_be_set_later():
    with pytest.raises(ValueError, match="learning_rate"):
        fo.FusedSGD().learning_rate = -1.0


def test_an_argument_that_decides_the_slots_cannot_change_after_building():
    weight, optimizer = tf.Variable(0.0), fo.FusedSGD()
    optimizer.build([weight])
    optimizer.momentum = 0.9
    with pytest.raises(ValueError, match="changed after it was built"):
        stepper(optimizer, [weight])(1.0)


@pytest.fixture
def trained(implementation):
    variables = [keras.Variable(np.ones((4, 3), "float32"), name=name) for name in ("good", "bad")]
    optimizer = fo.FusedAdam(implementation=implementation)
    optimizer.build(variables)
    before = snapshot(variables, optimizer.variables)
    yield optimizer, variables
    assert_same_bits(snapshot(variables, optimizer.variables), before)


@pytest.mark.parametrize(
    "gradient",
    [
        tf.ones([3]),
        tf.ones([3, 4]),
        tf.ones([]),
        tf.ones([4, 3], tf.int32),
        tf.ones([4, 3], tf.complex64),
        rows([0], [[1.0]]),
        rows([0, 1], [[1.0, 1.0, 1.0]]),
        tf.IndexedSlices(tf.ones([1, 3]), tf.constant([0.0])),
    ],
    ids=["broadcastable", "transposed", "scalar", "int", "complex", "width", "length", "indices"],
)
def test_a_bad_gradient_names_its_variable(trained, gradient):
    with pytest.raises(ValueError, match="'bad'"):
        stepper(*trained)(tf.ones([4, 3]), gradient)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_shape_that_is_wrong_only_when_the_graph_runs(trained, jit_compile):
    optimizer, variables = trained

    @tf.function(input_signature=[tf.TensorSpec(None)], jit_compile=jit_compile)
    def step(gradient):
        optimizer.apply([tf.ones([4, 3]), gradient], variables)

    with pytest.raises(tf.errors.InvalidArgumentError, match="gradient_of_bad"):
        step(tf.ones([1, 3]))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_sparse_lengths_that_differ_only_when_the_graph_runs(trained, jit_compile):
    optimizer, variables = trained

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)], jit_compile=jit_compile)
    def step(indices):
        optimizer.apply([tf.ones([4, 3]), tf.IndexedSlices(tf.ones([3, 3]), indices)], variables)

    for indices in ([0, 1], [0, 1, 2, 3]):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"row_of_bad|bad.. needs one"):
            step(tf.constant(indices))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_variable_without_a_fixed_shape_refuses_a_gradient_that_would_broadcast(jit_compile):
    weight = tf.Variable(tf.ones([4, 3]), shape=[None, 3], name="bad")
    step = stepper(fo.FusedSGD(1.0), [weight], "xla" if jit_compile else "graph")
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"gradient_of_bad|bad:0.. must have"):
        step(tf.ones([1, 3]))
    step(tf.ones([4, 3]))
    assert not weight.numpy().any()


@pytest.mark.sweep(17)
@pytest.mark.parametrize("index", [-1, 4, 2**31 - 1])
def test_an_index_out_of_range(trained, implementation, mode, index):
    step = stepper(*trained, mode)
    if (implementation, mode) == ("portable", "xla"):
        pytest.skip(
            "XLA drops assertions. tests/step/test_sparse.py shows that the row is ignored."
        )
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"not in \[0, 4\)"):
        step(tf.ones([4, 3]), rows([0, index], np.ones((2, 3))))


def test_calls_that_do_not_fit_the_variables(trained):
    optimizer, variables = trained
    gradient = tf.ones([4, 3])
    with pytest.raises(ValueError, match="1 gradients for 2 variables"):
        optimizer.apply([gradient], variables)
    with pytest.raises(ValueError, match="Unknown variable 'stranger'"):
        optimizer.apply([gradient], [keras.Variable(gradient, name="stranger")])
    with pytest.raises(ValueError, match="Expected a variable"):
        optimizer.apply([gradient], [gradient])
    with pytest.raises(ValueError, match="No gradients provided"):
        optimizer.apply([None, None], variables)


def test_a_variable_that_cannot_be_trained_leaves_the_optimizer_usable():
    optimizer, good = fo.FusedAdam(1.0, implementation="native"), tf.Variable(0.0)
    with pytest.raises(ValueError, match="'count:0' is int32"):
        optimizer.build([good, tf.Variable(1, name="count")])
    with pytest.raises(RuntimeError, match="no fixed shape"):
        optimizer.build([good, tf.Variable([1.0], shape=[None])])
    with pytest.raises(RuntimeError, match=r"'wide:0'.*no kernel for float64"):
        optimizer.build([good, tf.Variable(1.0, dtype=tf.float64, name="wide")])
    optimizer.apply([np.float64(1)], [good])
    assert len(optimizer.variables) == 4
    assert_close([good], [-1.0])


def test_bad_exclusions():
    with pytest.raises(ValueError, match="Pass names as `var_names`"):
        fo.FusedAdamW().exclude_from_weight_decay(["bias"])
    with pytest.raises(ValueError, match="regular expressions"):
        fo.FusedLAMB().exclude_from_layer_adaptation(var_names=["("])
