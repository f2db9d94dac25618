"""What a script may do to a stock optimizer works on ours, or is refused by name."""

import itertools
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import (
    OPTIMIZERS,
    ROOT,
    assert_close,
    assert_same_bits,
    in_mode,
    rows,
    small_model,
    stepper,
)


@pytest.mark.parametrize("method", ["update_step", "_backend_update_step", "_clip_gradients"])
def test_a_subclass_whose_method_would_never_be_called_is_refused(method):
    subclass = type("Mine", (fo.FusedAdam,), {method: lambda *_: None})
    with pytest.raises(TypeError, match=f"Mine overrides `{method}`"):
        subclass()


@pytest.mark.parametrize("wrap", [lambda inner: inner, fo.LossScaleOptimizer])
def test_a_subclass_sees_unscaled_gradients_in_apply(wrap):
    class Shifted(fo.FusedSGD):
        def apply(self, grads, trainable_variables=None):
            super().apply([each + 1 for each in grads], trainable_variables)

    weight, optimizer = keras.Variable(0.0), wrap(Shifted(1.0))
    optimizer.apply([optimizer.scale_loss(tf.constant(2.0))], [weight])
    assert float(weight) == -3


@pytest.mark.parametrize("clip", ["global_clipnorm", "clipnorm", "clipvalue"])
def test_an_infinite_threshold_clips_nothing(clip, implementation):
    weight = tf.Variable([0.0, 0.0])
    optimizer = fo.FusedSGD(1.0, implementation=implementation, **{clip: np.inf})
    stepper(optimizer, [weight], "graph")([3, 4])
    assert_close([weight], [[-3, -4]])
    assert clip != "global_clipnorm" or float(optimizer.grad_norm) == 5


def test_an_interrupt_anywhere_in_the_build_leaves_no_trace():
    def run(lines_until_the_interrupt):
        weights = [keras.Variable([1.0, 2.0], dtype=dtype) for dtype in ("float32", "bfloat16")]
        optimizer, count = fo.FusedAdam(0.5, use_ema=True), itertools.count()
        optimizer.add_group(weights[:1], learning_rate_scale=0.5)

        def interrupt(frame, event, _):
            if event == "line" and next(count) == lines_until_the_interrupt:
                raise KeyboardInterrupt
            return interrupt if frame.f_code.co_filename in watched else None

        sys.settrace(interrupt)
        try:
            optimizer.build(weights)
        except KeyboardInterrupt:
            count = None
        finally:
            sys.settrace(None)
        optimizer.apply([tf.ones(2)] * 2, weights)
        return count and next(count), [*weights, *optimizer.variables]

    watched = {
        str(ROOT / "tf_fusedopt" / name)
        for name in ("_compat.py", "_core/building.py", "_state/state.py")
    }
    lines, expected = run(None)
    # Each of the last lines, in which the optimizer takes the state over.
    for line in [*range(0, lines - 50, 17), *range(lines - 50, lines - 8)]:
        finished, state = run(line)
        assert not finished
        assert_same_bits(state, expected)


def test_apply_under_a_control_dependency_on_the_loss():
    def train(optimizer):
        model = small_model("l2")

        @tf.function
        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(tf.ones([2, 6]))) + sum(model.losses)
            gradients = tape.gradient(loss, model.weights)
            with tf.control_dependencies([loss]):
                optimizer.apply(gradients, model.weights)
            return loss

        return [step(), step(), *model.weights]

    assert_close(train(fo.FusedSGD(0.1)), train(keras.optimizers.SGD(0.1)))


@pytest.mark.filterwarnings("ignore:.*Taking the slower portable path")
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_complex_variables_and_those_without_a_fixed_shape(mode):
    def train(cls):
        phase, growing = (
            tf.Variable([1 + 2j, 3j], dtype=tf.complex64),
            tf.Variable([1.0], shape=[None]),
        )
        optimizers = cls(0.25, 0.5), cls(0.25)

        def step():
            optimizers[0].apply([phase * 1j], [phase])
            optimizers[1].apply([growing * 2], [growing])
            optimizers[1].apply([rows([0], [1.0])], [growing])

        step = in_mode(mode, step)
        step()
        growing.assign([1.0, 2.0, 3.0])
        step()
        return [tf.math.real(phase), tf.math.imag(phase), growing]

    assert_close(train(fo.FusedSGD), train(keras.optimizers.SGD))


def test_the_loss_scale_wrapper_takes_what_keras_takes():
    optimizer = fo.LossScaleOptimizer(fo.FusedSGD(), dynamic=True)
    older = optimizer.get_config() | {"weight_decay": None, "clipnorm": None, "use_ema": False}
    assert fo.LossScaleOptimizer.from_config(older).get_config() == optimizer.get_config()


# The name "Muon" stays Keras's.
@pytest.mark.parametrize("cls", [cls for cls in OPTIMIZERS if cls is not fo.Muon])
def test_keras_finds_an_optimizer_by_its_name(cls):
    assert type(keras.optimizers.get(cls.__name__)) is cls
    model = small_model()
    model.compile(cls.__name__)
    assert type(model.optimizer) is cls
