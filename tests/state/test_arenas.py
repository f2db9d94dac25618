"""State that lies in an arena is cheap to pass to a step, and behaves as variables do."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import assert_close, assert_same_bits, fit, in_mode, small_model, snapshot
from tf_fusedopt._backends import flat_buffer

SHAPES = [(3, 11), (), (32,), (5,)]


def stepped(shapes=SHAPES, dtype=tf.float32, **options):
    weights = [tf.Variable(tf.ones(shape, dtype)) for shape in shapes]
    gradients = [tf.fill(shape, index + 1.0) for index, shape in enumerate(shapes)]
    optimizer = fo.FusedAdam(0.1, **{"implementation": "native", **options})
    optimizer.apply(gradients, weights)
    return optimizer, weights, lambda: optimizer.apply(gradients, weights)


def test_a_step_takes_one_handle_for_each_weight_and_a_few_more():
    def handles(count):
        options = {"use_ema": True, "gradient_accumulation_steps": 2}
        *_, step = stepped([(3,)] * count, tf.float16, **options)
        captured = tf.function(step).get_concrete_function().captured_inputs
        return sum(tensor.dtype == tf.resource for tensor in captured)

    assert handles(40) - handles(2) == 38


def test_variables_of_their_own_give_the_same_bits(mode, monkeypatch):
    results = []
    for limit in (flat_buffer.MAX_SLICE_ELEMENTS, 5, 0):
        monkeypatch.setattr(flat_buffer, "MAX_SLICE_ELEMENTS", limit)
        optimizer, weights, step = stepped(
            dtype=tf.bfloat16, amsgrad=True, use_ema=True, gradient_accumulation_steps=2
        )
        step = in_mode(mode, step)
        for _ in range(4):
            step()
        kinds = {isinstance(each.value, flat_buffer.Slice) for each in optimizer.variables[2:-1]}
        assert kinds == {limit > 0, limit > 33}
        results.append(snapshot(weights, optimizer.variables))
    assert_same_bits(results[0], results[2])
    assert_same_bits(results[1], results[2])


def test_reads_and_writes_keep_their_order_around_a_step(mode):
    optimizer, _, step = stepped()
    first, _, second, *_ = optimizer.variables[2:]

    def run():
        before = tf.identity(first)
        first.assign(tf.zeros(first.shape))
        step()
        second.value.assign_add(1.0)
        return before, first + 0, second + 0

    assert_close(in_mode(mode, run)(), [np.full((3, 11), 0.1), np.full((3, 11), 0.1), 1.38])


def test_a_slot_is_a_tensorflow_variable_to_its_users():
    optimizer, _, _ = stepped()
    others = snapshot(optimizer.variables[3:])
    slot, values = optimizer.variables[2].value, np.arange(33, dtype="float32").reshape(3, 11)
    assert isinstance(slot, tf.Variable)
    assert (slot.shape, slot.dtype, slot.trainable) == ((3, 11), tf.float32, False)
    slot.assign(values + 1).assign_sub(np.ones_like(values))
    assert_same_bits([slot, np.asarray(slot), slot[1], -slot], [values, values, values[1], -values])
    assert_same_bits([tf.gather(slot, [2]), tf.reduce_max(slot)], [values[2:], values.max()])
    assert_same_bits([tf.function(lambda each: each * 1)(optimizer.variables[2])], [values])
    for wrong in (values.T, np.float32(1)):
        with pytest.raises(ValueError, match=r"of shape \(3, 11\)"):
            slot.assign(wrong)
    assert_same_bits(snapshot(optimizer.variables[3:]), others)


def test_a_checkpoint_does_not_show_the_arenas(tmp_path):
    source, _, step = stepped(dtype=tf.float16)
    step()
    path = tf.train.Checkpoint(optimizer=source).write(str(tmp_path / "arenas"))
    plain, _, _ = stepped(dtype=tf.float16, implementation="portable")
    expected = tf.train.Checkpoint(optimizer=plain).write(str(tmp_path / "plain"))
    assert tf.train.list_variables(path) == tf.train.list_variables(expected)
    for target in (plain, stepped(dtype=tf.float16)[0]):
        tf.train.Checkpoint(optimizer=target).read(path).assert_consumed()
        assert_same_bits(target.variables, source.variables)
        assert_same_bits(
            *(list(each._engine.live_state().by_key().values()) for each in (target, source))
        )


def test_an_asynchronous_checkpoint_holds_the_step_at_which_it_was_asked_for(tmp_path):
    source, _, step = stepped([(3,)] * 20)
    expected, checkpoint = snapshot(source.variables), tf.train.Checkpoint(optimizer=source)
    path = checkpoint.write(str(tmp_path / "a"), tf.train.CheckpointOptions(enable_async=True))
    step()
    checkpoint.sync()
    target, _, _ = stepped([(3,)] * 20)
    tf.train.Checkpoint(optimizer=target).read(path).expect_partial()
    assert_same_bits(target.variables, expected)


def test_a_slot_that_is_a_functions_argument_is_no_snapshot():
    optimizer, _, step = stepped()

    @tf.function
    def read_and_clear_after_a_step(slot):
        step()
        value = slot + 0
        slot.assign(tf.zeros_like(value))
        return value

    scalar = optimizer.variables[4].value
    assert_close([read_and_clear_after_a_step(scalar) for _ in range(2)], [0.38, 0.2])
    assert (float(scalar), float(tf.identity(scalar)), int(tf.size(scalar))) == (0, 0, 1)
    assert read_and_clear_after_a_step.experimental_get_tracing_count() == 1


def test_accumulators_that_are_sent_are_variables_of_their_own():
    optimizer = fo.DGCMomentum(gradient_accumulation_steps=2, implementation="native")
    optimizer.build([tf.Variable([1.0])])
    (buffers,) = optimizer._engine.state.replicas[0].parameters
    assert isinstance(buffers.slots["momentum"], flat_buffer.Slice)
    assert not isinstance(buffers.accumulator, flat_buffer.Slice)


def test_a_saved_model_holds_a_training_step_only_without_arenas(tmp_path):
    def exported(**options):
        module = tf.Module()
        module.optimizer, module.weights, step = stepped(**options)
        module.step = tf.function(step, input_signature=[])
        tf.saved_model.save(module, str(tmp_path))
        return module

    with pytest.raises(ValueError, match='export a training step, use `implementation="portable"'):
        exported()
    module, loaded = exported(implementation="portable"), tf.saved_model.load(tmp_path)
    for each in (module, loaded):
        each.step()
    assert_same_bits(loaded.weights, module.weights)
    path, (native, _, _) = tf.train.Checkpoint(loaded).write(str(tmp_path / "later")), stepped()
    tf.train.Checkpoint(optimizer=native).read(path).expect_partial()
    assert_same_bits(native.variables, module.optimizer.variables)


def test_keras_swaps_the_averages():
    models = small_model(), small_model()
    for model, cls in zip(models, (fo.FusedAdam, keras.optimizers.Adam), strict=True):
        fit(model, cls(0.1, use_ema=True), callbacks=[keras.callbacks.SwapEMAWeights(True)])
    assert_close(*(model.weights for model in models))
