"""The private names that tf_fusedopt/_compat leans on still mean what they are taken to."""

import ast
import re
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import ROOT, assert_same_bits, fit, regression_data, run_code, small_model
from tf_fusedopt._compat import (
    keras_internals,
    names,
    saving_internals,
    tf_internals,
)
from tf_fusedopt._core import wrappers
from tf_fusedopt._keras.adapter import ModelAdapter, Plugin

# Keras's source has these too.
NOT_CHECKED = {
    "_tf_shuffle",  # It only tells that Keras shuffles alike by itself.
    "_optimizer",  # Ours.
    "_path",  # Ours.
    "_replace",  # A named tuple's.
    # TensorFlow's.
    "_class",
    "_copy_trackable_to_cpu",
    "_export_to_saved_model_graph",
    "_restore_from_tensors",
    "_serialize_to_tensors",
    "_trackable_children",
    "_write_object_proto",
}


def test_the_optimizers_base(mirrored):
    with mirrored.scope():
        weight, optimizer = keras.Variable(1.0), fo.FusedSGD(use_ema=True)
    optimizer.build([weight])
    base = keras_internals.KerasBase(optimizer)
    assert base.micro_step is optimizer.iterations
    assert len({base.key_of(each) for each in (weight, weight.value, *weight.value.values)}) == 1
    ((variable, average),) = keras_internals.averaged_variables(optimizer)
    assert variable is weight
    assert average is optimizer.variables[2]


def test_the_swap_callbacks_hooks():
    calls = []

    class Recorder(keras_internals.KerasSwapEMAWeights):
        def _swap(self):
            calls.append("swap")

        def _keep_swapped(self):
            calls.append("keep")

    callback = Recorder(swap_on_epoch=True)
    callback.set_params({"epochs": 1})
    callback.on_epoch_end(0)
    assert calls == ["swap", "keep"]


@pytest.mark.parametrize("wrap", [keras.optimizers.LossScaleOptimizer, fo.LossScaleOptimizer])
def test_keras_loss_scale_is_noticed(wrap):
    inner = fo.FusedSGD()
    wrap(inner).apply([tf.constant(1.0)], [keras.Variable(1.0)])
    assert inner._engine.is_scaled_by_keras == (wrap is not fo.LossScaleOptimizer)


def test_the_entries_of_a_weights_file(tmp_path):
    seen = []

    class Recorder(keras.optimizers.SGD):
        def load_own_variables(self, store):
            entries = saving_internals.Entries(store)
            rate = entries.innermost().readers(beside=False)["1"]()
            seen.append((entries.is_of_wrapper(), float(np.asarray(rate))))

    model, path = small_model(), tmp_path / "model.weights.h5"
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.5)))
    model.save_weights(path)
    for optimizer in (Recorder(), keras.optimizers.LossScaleOptimizer(Recorder())):
        model.compile(optimizer)
        model.load_weights(path)
    assert seen == [(True, 0.5), (False, 0.5)]


@pytest.mark.sweep(1)
@pytest.mark.filterwarnings("error:Skipping")
@pytest.mark.parametrize(
    "wrap", [lambda inner: inner, fo.LossScaleOptimizer], ids=["bare", "scaled"]
)
def test_a_model_trains_saves_and_resumes(wrap, tmp_path):
    def compiled():
        model = small_model("l2")
        model.compile(wrap(fo.FusedAdam(0.1, gradient_accumulation_steps=3)), "mse")
        model.optimizer.build(model.trainable_weights)
        return model

    def trained(model):
        model.fit(*regression_data(), 8, shuffle=False, verbose=0)
        return [*model.weights, *model.optimizer.variables]

    original, whole, in_shards = compiled(), compiled(), compiled()
    trained(original)
    original.save(tmp_path / "model.keras")
    original.save_weights(tmp_path / "whole.weights.h5")
    original.save_weights(tmp_path / "shards.weights.json", max_shard_size=1e-6)
    assert len(list(tmp_path.glob("shards*.h5"))) > 1
    whole.load_weights(tmp_path / "whole.weights.h5")
    in_shards.load_weights(tmp_path / "shards.weights.json")
    expected = trained(original)
    for model in (keras.saving.load_model(tmp_path / "model.keras"), whole, in_shards):
        assert_same_bits(trained(model), expected)


def test_the_order_of_ops_and_what_a_call_only_reads():
    read, written = tf.Variable(1.0), tf.Variable(1.0)
    inner = tf.function(lambda: written.assign_add(read + 0.0))
    graph = tf.function(lambda: inner()).get_concrete_function().graph
    order = [tf_internals.creation_order(op) for op in graph.get_operations()]
    assert order == sorted(set(order))
    (call,) = (op for op in graph.get_operations() if op.type == "StatefulPartitionedCall")
    (position,) = tf_internals.read_only_inputs(call)
    assert any(
        outer is read.handle and own is call.inputs[position] for outer, own in graph.captures
    )


def test_which_ops_wait_for_earlier_ones_and_an_added_edge():
    made = []

    def step():
        made.extend([tf.timestamp().op, tf.random.uniform([]).op, tf.timestamp().op])
        tf_internals.add_control_input(tf.constant(1.0, name="later").op, made[1])

    graph = tf.function(step, autograph=False).get_concrete_function().graph
    assert [tf_internals.keeps_program_order(op) for op in made] == [True, False, True]
    assert [op.control_inputs for op in made] == [[], [], made[:1]]
    assert graph.get_operation_by_name("later").control_inputs == [made[1]]


def test_which_ops_xla_compiles():
    assert all(
        map(tf_internals.xla_compiles, ["MatMul", "While", "Assert", "StatefulPartitionedCall"])
    )
    assert not any(map(tf_internals.xla_compiles, ["EagerPyFunc", "StringJoin"]))


def test_whether_a_trace_is_for_xla():
    seen = []

    def look():
        seen.append(tf_internals.is_traced_for_xla(tf.compat.v1.get_default_graph()))

    for jit_compile in (False, True):
        tf.function(lambda: tf.function(lambda: look())(), jit_compile=jit_compile)()
    assert seen == [False, True]


def test_the_state_of_a_stock_optimizer():
    model, optimizer = small_model(), keras.optimizers.AdamW(gradient_accumulation_steps=2)
    optimizer.exclude_from_weight_decay(model.weights[:1], ["bias"])
    twin = keras.optimizers.AdamW(1.0, weight_decay=1.0)
    keras_internals.copy_exclusions(optimizer, twin)
    twin.apply([tf.zeros(weight.shape) for weight in model.weights], model.weights)
    assert [bool(np.any(weight)) for weight in model.weights[::2]] == [True, False]
    optimizer.apply([tf.ones(2)], model.weights[3:])
    assert keras_internals.trained_variables(optimizer)[0] is model.weights[3]
    assert keras_internals.indices_in(twin, model.weights[2:3]) == [2]
    assert np.all(keras_internals.accumulators_of(optimizer)[0].numpy() == 1)
    assert (int(keras_internals.micro_step_of(optimizer)), int(optimizer.iterations)) == (1, 0)


def test_a_models_layers_and_first_epoch():
    model = keras.Sequential([small_model()])
    assert {"hidden", "head"} <= {layer.name for layer in keras_internals.all_layers(model)}
    keras_internals.set_first_epoch(model, 2)
    assert len(fit(model, "sgd", epochs=3)["loss"]) == 1


def test_the_hooks_in_fit():
    model, seen = small_model(), []

    class Recorder(Plugin):
        def batch_to_build_on(self, epochs):
            seen.append(len(epochs.first_batch()))

        def make_train_function(self, proceed, step):
            def recorded(data):
                seen.append(tf_internals.is_traced_for_xla(tf.compat.v1.get_default_graph()))
                return step(data)

            with keras_internals.without_xla(model):
                return proceed(recorded)

    model.compile("sgd", "mse", jit_compile=True)
    ModelAdapter(model, [Recorder])
    model.fit(*regression_data(), verbose=0)
    assert seen[0] == 2
    assert set(seen[1:]) == {False}
    assert model.jit_compile


class Seeing(keras.Model):
    def train_step(self, data):
        self.seen += data[0].numpy().tolist()
        return {"loss": 0.0}  # Keras 3.12 needs a log.


def samples_seen(prepare, **options):
    model, callback = Seeing(), keras.callbacks.Callback()
    model.compile(fo.FusedSGD(), run_eagerly=True)
    model.seen, callback.on_train_begin = [], lambda _: prepare(model.optimizer._engine.fit.epochs)
    model.fit(np.arange(8), np.arange(8), 1, 2, verbose=0, callbacks=[callback], **options)
    return list(model.seen)


@pytest.mark.filterwarnings("ignore:Your input ran out of data")  # Older Keras says so.
@pytest.mark.parametrize(("steps", "expected"), [(None, [0, 1, 0, 1]), (3, [0, 1, 2, 3])])
def test_an_epoch_that_ends_early(steps, expected):
    left = []

    def prepare(epochs):
        def first_two(executions):
            for first, last, batches in executions:
                batch = iter([next(batches)])
                if first == 2:
                    return epochs.end_early(batch)
                yield first, last, batch

        epochs.filter(first_two)
        epochs.after_each(lambda: left.append(epochs.steps))

    assert samples_seen(prepare, shuffle=False, steps_per_epoch=steps) == expected
    assert set(left) == {steps or 8}


def test_arrays_are_shuffled_alike_whatever_the_seed():
    orders = []
    for seed in range(2):
        keras.utils.set_random_seed(seed)
        orders.append(samples_seen(lambda epochs: epochs.shuffle_alike(lambda: 7), shuffle=True))
    assert orders[0] == orders[1] != [*range(8)] * 2
    assert sorted(orders[0][:8]) == sorted(orders[0][8:]) == [*range(8)]


def test_the_statistics_of_a_batch(monkeypatch):
    stock = keras.layers.BatchNormalization
    monkeypatch.setattr(stock, "_moments", stock._moments)  # So that the hook is taken out.
    keras_internals.hook_batch_statistics(
        lambda layer, own, *given: (own(*given)[0] + 1, tf.constant([0.999]))
    )
    assert np.allclose(stock()(tf.ones([2, 3, 1]), training=True), -1)


def test_a_stock_optimizer_that_does_not_reduce(mirrored):
    with mirrored.scope():
        weight, optimizer = keras.Variable(0.0), keras.optimizers.SGD(1.0)
    with keras_internals.in_strategy_of(optimizer):
        assert tf.distribute.get_strategy() is mirrored
    keras_internals.leave_gradients_unreduced(optimizer)
    mirrored.run(lambda: optimizer.apply([tf.constant(1.0)], [weight]))
    assert weight.numpy() == -1


def test_a_replica_keeps_its_added_losses_and_can_hide_its_strategy(mirrored):
    model = keras.Sequential()

    def on_replica():
        context = tf.distribute.get_replica_context()
        with keras_internals.keeping_added_losses(model):
            model._clear_losses()
            model.add_loss(tf.cast(context.replica_id_in_sync_group, tf.float32))
            context.all_reduce("SUM", tf.ones([]))
            with tf_internals.as_on_one_device():
                return sum(model.losses) + keras.losses.MeanSquaredError()([0.0], [2.0])

    assert mirrored.experimental_local_results(mirrored.run(on_replica)) == (4, 5)


def test_a_variable_that_no_strategy_mirrors(mirrored):
    with mirrored.scope():
        variable = tf_internals.UnmirroredVariable(1.0)
    assert type(variable) is type(tf.Variable(1.0))


def test_functions_trace_again(monkeypatch):
    module = tf_internals.function_context
    monkeypatch.setattr(module, "make_function_context", module.make_function_context)
    function = tf.function(lambda: tf.constant(1), autograph=False)
    for count in (1, 2, 3):
        function(), function()
        assert function.experimental_get_tracing_count() == count
        tf_internals.forget_traces()


def test_keras_wrappers_save_only_their_own_variables():
    wrapper, store = keras.optimizers.LossScaleOptimizer(fo.FusedSGD(momentum=0.9)), {}
    wrapper.build([keras.Variable(1.0)])
    wrappers.file_methods_for(wrapper)["save_own_variables"](store)
    assert sorted(store) == [*"0123", "format_version"]
    assert store["3"] == 2**15


def test_the_model_in_a_file(tmp_path):
    seen, model = [], small_model()

    class Recorder(keras.optimizers.SGD):
        def save_own_variables(self, store):
            seen.append(saving_internals.model_in_file())

        load_own_variables = save_own_variables

    model.compile(Recorder())
    model.save_weights(tmp_path / "a.weights.h5")
    model.load_weights(tmp_path / "a.weights.h5")
    assert seen == [model, model]
    assert saving_internals.model_in_file() is None


def test_no_other_module_imports_private_packages():
    for path in (ROOT / "tf_fusedopt").rglob("*.py"):
        private = re.search(r"keras\.src|tensorflow\.python|__internal__", path.read_text())
        assert not private or path.parent.name == "_compat", path


def renamed(source, name):
    return re.sub(rf"\b{name}\b", f"{name}_v2", source)


def required_in(node):
    """The arguments of each call of `require`."""
    calls = (call for call in ast.walk(node) if isinstance(call, ast.Call))
    return [
        [argument.value for argument in call.args]
        for call in calls
        if getattr(call.func, "id", None) == "require"
    ]


COMPAT = [ast.parse(path.read_text()) for path in (ROOT / "tf_fusedopt/_compat").glob("*.py")]
REQUIRED = [call for module in COMPAT for call in required_in(module)]


def test_this_keras_has_every_name_that_is_required():
    assert len(REQUIRED) > 20
    for module, *required in REQUIRED:
        if module != "optimizers.multi_optimizer" or hasattr(keras.optimizers, "MultiOptimizer"):
            names.require(module, *required)


@pytest.mark.parametrize("module", ["moved.away", "layers.layer"])
def test_a_missing_name_is_refused_with_the_keras_to_install(module):
    message = rf"no `_gone` in keras\.src\.{module}.* pip install 'keras>=3.12,<3.17'"
    with pytest.raises(RuntimeError, match=message):
        names.require(module, "_gone")


def test_a_renamed_name_stops_only_the_feature_that_uses_it(tmp_path):
    shutil.copytree(Path(keras.__file__).parent, tmp_path / "keras")
    for path in tmp_path.rglob("*.py"):
        if "_h5_entry_path" in (source := path.read_text()):
            path.write_text(renamed(source, "_h5_entry_path"))
    code = f"""
        import sys
        sys.path.insert(0, "{tmp_path}")
        import keras, numpy as np, tf_fusedopt as fo

        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile(fo.FusedSGD(), "mse", run_eagerly=True)
        model.fit(np.ones((2, 1)), np.ones(2), verbose=0)
        try:
            model.save_weights("{tmp_path}/a.weights.h5")
        except RuntimeError as error:
            print(error)
    """
    assert "no `_h5_entry_path`" in run_code(code)


def test_every_private_name_of_keras_is_checked():
    def private_names_in(paths):
        return {name for path in paths for name in re.findall(r"\b_[a-z]\w+", path.read_text())}

    ours = private_names_in((ROOT / "tf_fusedopt/_compat").glob("*.py"))
    of_keras = private_names_in(Path(keras.__file__).parent.glob("src/**/*.py"))
    checked = {name for _, *required in REQUIRED for name in required}
    assert "_h5_entry_path" in ours & of_keras
    assert (ours & of_keras) - checked - NOT_CHECKED == set()
