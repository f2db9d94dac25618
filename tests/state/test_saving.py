import copy
import json
import pickle
import shutil
import warnings

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests import resuming
from tests.helpers import (
    ROOT,
    STOCK,
    assert_close,
    assert_same_bits,
    finish,
    fit,
    regression_data,
    small_model,
    snapshot,
    start_python,
)
from tf_fusedopt._saving import state_dict

pytestmark = pytest.mark.filterwarnings("error:Skipping")
WRAPPERS = {"bare": lambda inner: inner, "ours": fo.LossScaleOptimizer}
WRAPPERS["keras"] = keras.optimizers.LossScaleOptimizer


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.weights.h5"


def trained(optimizer):
    model = small_model()
    fit(model, optimizer, epochs=1)
    return model


def compiled(optimizer, built=True):
    model = small_model()
    model.compile(optimizer, "mse")
    if built:
        optimizer.build(model.trainable_weights)
    return model


@pytest.mark.long
@pytest.mark.parametrize("replicas", [1, 2])
def test_resumes_bit_for_bit_inside_a_window_in_a_new_process(replicas, mirrored, tmp_path):
    expected = resuming.save_midway(tmp_path, mirrored if replicas == 2 else None)
    finish(start_python("-m", "tests.resuming", tmp_path, replicas, *resuming.FORMATS))
    for kind in resuming.FORMATS:
        assert_same_bits(list(np.load(tmp_path / f"{kind}.npz").values()), expected)


def test_files_of_format_version_1_still_resume(tmp_path):
    """tests/data/format_1 holds the output of `save_midway`. It is never written again."""
    # Keras 3.12 cannot read the Embedding that Keras 3.16 wrote into the `.keras` file.
    kinds = resuming.FORMATS[keras.__version__.startswith("3.12.") :]
    folder = shutil.copytree(ROOT / "tests/data/format_1", tmp_path / "copy")
    # oneDNN rounds the model's bfloat16 products otherwise on CPUs that have instructions for them.
    finish(start_python("-m", "tests.resuming", folder, 1, *kinds, TF_ENABLE_ONEDNN_OPTS="0"))
    expected = list(np.load(folder / "expected.npz").values())
    for kind in kinds:
        assert_close(list(np.load(folder / f"{kind}.npz").values()), expected)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(("saved_on", "loaded_on"), [(2, 1), (1, 2)])
def test_an_open_window_survives_another_number_of_replicas(saved_on, loaded_on, mirrored, path):
    def start(replicas):
        with resuming.scope_of(mirrored if replicas == 2 else None):
            return compiled(fo.FusedSGD(0.1, 0.9, gradient_accumulation_steps=2))

    x, y = regression_data()
    original, resumed = start(saved_on), start(loaded_on)
    original.fit(x[:24], y[:24], 8, verbose=0, shuffle=False)
    original.save_weights(path)
    resumed.load_weights(path)
    saved = tf.train.Checkpoint(optimizer=original.optimizer).write(str(path.parent / "tf"))
    tf.train.Checkpoint(optimizer=(restored := start(loaded_on)).optimizer).read(saved)
    for model in (original, resumed, restored):
        model.fit(x[24:], y[24:], 8, verbose=0)
    assert_close([*resumed.weights, *restored.weights], original.weights * 2)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (fo.FusedSGD, {"momentum": 0.9, "gradient_accumulation_steps": 3}),
        (fo.FusedAdam, {"amsgrad": True}),
        (fo.FusedAdamW, {"use_ema": True}),
        (fo.FusedLAMB, {}),
        (fo.FusedLion, {}),
        (fo.FusedRMSprop, {"momentum": 0.5, "centered": True}),
    ],
)
def test_stock_state_loads_into_the_fused_twin(cls, options, built, path):
    stock = trained(STOCK[cls](**options))
    stock.save_weights(path)
    saved = tf.train.Checkpoint(optimizer=stock.optimizer).write(str(path.parent / "tf"))
    from_h5, from_checkpoint = (compiled(cls(**options), built) for _ in range(2))
    from_h5.load_weights(path)
    tf.train.Checkpoint(optimizer=from_checkpoint.optimizer).read(saved).expect_partial()
    for model in (stock, from_h5, from_checkpoint):
        model.fit(*regression_data(), 8, 2, verbose=0, shuffle=False, initial_epoch=1)
    assert_close(from_h5.weights, stock.weights)
    assert_close(from_checkpoint.weights, stock.weights)


@pytest.mark.sweep(7)
@pytest.mark.parametrize("inner", [fo.FusedAdam, keras.optimizers.Adam])
@pytest.mark.parametrize("loaded_in", WRAPPERS)
@pytest.mark.parametrize("saved_in", WRAPPERS)
def test_state_moves_in_and_out_of_loss_scale_wrappers(saved_in, loaded_in, inner, path):
    saved, loaded = inner(), fo.FusedAdam()
    source = compiled(WRAPPERS[saved_in](saved))
    source.optimizer.apply([tf.ones(weight.shape) for weight in source.weights], source.weights)
    if saved_in != "bare":
        source.optimizer.dynamic_scale.assign(8.0)
    source.save_weights(path)
    target = compiled(WRAPPERS[loaded_in](loaded))
    target.load_weights(path)
    assert int(loaded.iterations) == 1
    assert_same_bits(loaded.variables, saved.variables)
    if loaded_in != "bare":
        assert float(target.optimizer.dynamic_scale) == (2**15 if saved_in == "bare" else 8)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_another_rules_state_is_reported_and_not_used(wrapper, path):
    trained(WRAPPERS[wrapper](fo.FusedAdam())).save_weights(path)
    lamb = fo.FusedLAMB()
    model = compiled(WRAPPERS[wrapper](lamb))
    before = snapshot(lamb.variables)
    with pytest.warns(UserWarning, match="saved with rule 'adam', but this optimizer has 'lamb'"):
        model.load_weights(path)
    assert_same_bits(lamb.variables, before)


def test_another_rules_checkpoint_is_refused_before_anything_is_restored(tmp_path):
    source, target = trained(fo.FusedAdam()), compiled(fo.FusedLAMB())
    saved = tf.train.Checkpoint(optimizer=source.optimizer).write(str(tmp_path / "tf"))
    before = snapshot(target.weights, target.optimizer.variables)
    with pytest.raises(ValueError, match="saved with rule 'adam'"):
        tf.train.Checkpoint(optimizer=target.optimizer).read(saved)
    assert_same_bits(snapshot(target.weights, target.optimizer.variables), before)


def test_state_that_waits_for_the_build_crosses_from_one_kind_of_file_to_the_other(path):
    source = trained(fo.FusedAdam())
    first, second, third = (compiled(fo.FusedAdam(), built=False) for _ in range(3))
    source.save_weights(path)
    first.load_weights(path)
    tf.train.Checkpoint(second).read(tf.train.Checkpoint(first).write(str(path.parent / "tf")))
    second.optimizer.learning_rate = source.optimizer.learning_rate = 0.5
    second.save_weights(path)
    third.optimizer.build(third.weights)
    third.load_weights(path)
    assert_same_bits(third.optimizer.variables, source.optimizer.variables)


def test_a_checkpoint_may_hold_the_step_count_under_a_second_name(tmp_path):
    def checkpoint(model):
        return tf.train.Checkpoint(step=model.optimizer.iterations, model=model)

    source, target = trained(fo.FusedAdam()), compiled(fo.FusedAdam())
    checkpoint(target).read(checkpoint(source).write(str(tmp_path / "tf"))).assert_consumed()
    assert_same_bits(target.optimizer.variables, source.optimizer.variables)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_checkpoint_of_other_trained_layers_changes_nothing(wrapper, tmp_path):
    def frozen(number):
        model = keras.Sequential([keras.Input((2,)), *(keras.layers.Dense(2) for _ in range(2))])
        model.layers[number].trainable = False
        model.compile(WRAPPERS[wrapper](fo.FusedAdam()))
        model.optimizer.build(model.trainable_weights)
        return model, tf.train.Checkpoint(model=model, optimizer=model.optimizer)

    saved, (model, checkpoint) = frozen(0)[1].write(str(tmp_path / "tf")), frozen(1)
    before = snapshot(model.weights)
    with pytest.raises(ValueError, match=r"it has nothing for '.*kernel'"):
        checkpoint.read(saved)
    assert_same_bits(model.weights, before)


def replaced(file, key, value):
    del file[key]
    file[key] = value


def as_array(text):
    return np.frombuffer(text.encode(), np.uint8)


HEADER = "optimizer/fused_state/vars/header"
DAMAGES = {
    "Upgrade tf_fusedopt": lambda file: replaced(file, HEADER, as_array('{"format_version": 3}')),
    "header cannot be read": lambda file: replaced(file, HEADER, file[HEADER][:50]),
    "lacks its array 'header'": lambda file: file.pop(HEADER),
    "lacks its array '4'": lambda file: file.pop("optimizer/vars/4"),
    "'4' is not what was": lambda file: replaced(file, "optimizer/vars/4", np.ones(7, "float32")),
    "checksums cannot be read": lambda file: file.pop("optimizer/fused_state/vars/checksums"),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_a_damaged_file_or_a_later_format_is_named_and_changes_nothing(message, path):
    source, model = compiled(fo.FusedAdam()), compiled(fo.FusedAdam())
    source.optimizer.apply([tf.ones(weight.shape) for weight in source.weights])
    source.save_weights(path)
    with h5py.File(path, "r+") as file:
        DAMAGES[message](file)
    before = snapshot(model.weights, model.optimizer.variables)
    with pytest.raises(ValueError, match=f"{message}.*Nothing was loaded"):
        model.load_weights(path)
    assert_same_bits(snapshot(model.weights, model.optimizer.variables), before)


def test_a_checkpoint_of_a_later_format_changes_nothing(tmp_path, monkeypatch):
    source, model = trained(fo.FusedAdam()), compiled(fo.FusedAdam())
    with monkeypatch.context() as patch:
        patch.setattr("tf_fusedopt._saving.header.FORMAT_VERSION", 3)
        saved = tf.train.Checkpoint(source).write(str(tmp_path / "tf"))
    before = snapshot(model.weights, model.optimizer.variables)
    with pytest.raises(ValueError, match="Upgrade tf_fusedopt"):
        tf.train.Checkpoint(model).read(saved)
    assert_same_bits(snapshot(model.weights, model.optimizer.variables), before)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_narrow_state_is_saved_and_loaded_as_it_is_stored(wrapper, path, monkeypatch):
    def built():
        model = keras.Sequential([keras.Input((512,)), keras.layers.Dense(512, dtype="bfloat16")])
        model.compile(
            WRAPPERS[wrapper](fo.FusedAdam(state_dtype="int8", master_weights="remainder"))
        )
        model.optimizer.build(model.weights)
        return model

    source, targets = built(), [built(), built()]
    source.optimizer.apply(
        [tf.random.normal(each.shape) for each in source.weights], source.weights
    )
    with monkeypatch.context() as patch:
        for name in ("from_bytes", "to_bytes", "with_remainder", "remainder_of"):
            patch.delattr(f"tf_fusedopt._backends.formats.{name}")
        source.save_weights(path)
        targets[0].load_weights(path)
        tf.train.Checkpoint(targets[1]).read(
            tf.train.Checkpoint(source).write(str(path.parent / "tf"))
        )
    for file in (path, path.parent / "tf.data-00000-of-00001"):
        assert 6.125 < file.stat().st_size / 512**2 < 6.3
    for target in targets:
        assert_same_bits(target.optimizer.variables, source.optimizer.variables)


def test_a_stock_optimizer_skips_state_in_blocks_and_takes_the_weights(path, monkeypatch):
    monkeypatch.setattr("tf_fusedopt._state.layout.MIN_ELEMENTS_FOR_INT8", 3)
    source, model = trained(fo.FusedAdam(state_dtype="int8")), compiled(keras.optimizers.Adam())
    source.save_weights(path)
    with pytest.warns(UserWarning, match="the saved optimizer has 0 variables"):
        model.load_weights(path)
    assert_same_bits(model.weights, source.weights)


@pytest.mark.parametrize("wrapper", ["bare", "ours"])
def test_an_optimizer_by_itself_can_be_pickled(wrapper):
    optimizer = WRAPPERS[wrapper](fo.FusedAdamW(0.25))
    assert float(pickle.loads(pickle.dumps(optimizer)).learning_rate) == 0.25


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="Keras is too old")
def test_a_checkpoint_holds_the_optimizers_of_a_multi_optimizer(tmp_path):
    def multi():
        chosen = keras.optimizers.OptimizerMap(fo.FusedAdam(), {".*bias": fo.FusedLion()})
        return keras.optimizers.MultiOptimizer(chosen)

    source, target = trained(multi()), compiled(multi(), built=False)
    tf.train.Checkpoint(target).read(tf.train.Checkpoint(source).write(str(tmp_path / "tf")))
    target.optimizer.build(target.weights)
    assert_same_bits(target.optimizer.variables, source.optimizer.variables)


def test_a_dict_serves_as_a_store():
    source, target, store = trained(fo.FusedAdam()), compiled(fo.FusedAdam()), {}
    source.optimizer.save_own_variables(store)
    target.optimizer.load_own_variables(store)
    assert_same_bits(target.optimizer.variables, source.optimizer.variables)


@pytest.mark.parametrize("epochs", [0, 1])
def test_exclusions_survive_saving(epochs, tmp_path):
    model, optimizer = small_model(), fo.FusedLAMB(weight_decay=0.5, regularizer="l1")
    optimizer.exclude_from_weight_decay([model.layers[0].kernel])
    optimizer.exclude_from_layer_adaptation(var_names=["head/"])
    model.compile(optimizer, "mse")
    if epochs:
        model.fit(*regression_data(), verbose=0)
    model.save(tmp_path / "model.keras")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    for each in (model, loaded):
        each.fit(*regression_data(), verbose=0, shuffle=False)
    assert loaded.optimizer.summary(None).count("excluded") == 1
    assert_same_bits(loaded.weights, model.weights)


def test_loaded_exclusions_reach_a_step_that_is_traced_already(path):
    optimizer = fo.FusedAdamW(weight_decay=0.9)
    optimizer.exclude_from_weight_decay(var_names=["kernel"])
    source, target = trained(optimizer), trained(fo.FusedAdamW(weight_decay=0.9))
    source.save_weights(path)
    target.load_weights(path)
    for model in (source, target):
        model.fit(*regression_data(), 8, verbose=0, shuffle=False)
    assert_same_bits(target.weights, source.weights)


def test_sharded_weights_files(tmp_path):
    source = trained(fo.LossScaleOptimizer(fo.FusedAdam()))
    source.save_weights(tmp_path / "model.weights.json", max_shard_size=700 / 2**30)
    target = compiled(fo.FusedAdam())
    target.load_weights(tmp_path / "model.weights.json")
    assert_same_bits(target.optimizer.variables, source.optimizer.inner_optimizer.variables)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_compiled_model_can_be_copied(clone):
    model = trained(fo.FusedLARS())
    assert_same_bits(clone(model).optimizer.variables, model.optimizer.variables)


def test_a_trained_model_exports_for_serving(tmp_path):
    model, (x, _) = trained(fo.FusedAdam()), regression_data()
    model.export(tmp_path / "exported", verbose=False)
    tf.saved_model.save(model, str(tmp_path / "saved"))
    exported = tf.saved_model.load(tmp_path / "exported")
    assert_close([exported.serve(x)], [model(x)])


@pytest.mark.parametrize(
    "optimizer",
    [
        fo.FusedSGD(0.5, 0.8, True, lazy=True, regularizer="l1", accumulation_reduction="sum"),
        fo.FusedAdam(0.5, 0.8, 0.7, 0.1, True, skip_nonfinite=True, implementation="portable"),
        fo.FusedAdamW(0.5, 0.3, decay_regularized=True),
        fo.FusedLAMB(0.5, 0.8, 0.7, 0.1, decay_in_trust_ratio=False),
        fo.FusedLARS(0.5, 0.8, 0.7, 0.1, True),
        fo.FusedLion(0.5, 0.8, 0.7, lazy=True),
        fo.FusedRMSprop(0.5, 0.8, 0.7, 0.1, True, lazy=True),
        fo.DGCMomentum(0.5, 0.8, True, (0.5, 0.7), 2, 3, 4, False),
        fo.DistributedFusedLAMB(0.5, 0.8, 0.7, 0.1, False, False, 2, True, 16, False, False),
        fo.LossScaleOptimizer(fo.FusedSGD(), 8.0, 3, 2.0),
    ],
)
def test_the_config_holds_every_argument(optimizer):
    serialized = json.loads(json.dumps(keras.optimizers.serialize(optimizer)))
    assert serialized["module"] == "tf_fusedopt"
    restored = keras.optimizers.deserialize(serialized)
    assert type(restored) is type(optimizer)
    plain = (bool, int, float, str, tuple, type(None))
    for name, value in vars(optimizer).items():
        if not name.startswith("_") and isinstance(value, plain):
            assert getattr(restored, name) == value, name


class WithOwnVariable(fo.FusedAdam):
    """With a schedule, its variable stands where the learning rate would."""

    shape = ()

    def build(self, variables):
        if not self.built:
            self.extra = self.add_variable(self.shape, name="extra")
        super().build(variables)


def scheduled(cls):
    return cls(keras.optimizers.schedules.CosineDecay(0.1, 99))


@pytest.mark.sweep(2)
@pytest.mark.parametrize("shape", [(), (3,)], ids=["scalar", "vector"])
@pytest.mark.parametrize("role", ["variable_1", "learning_rate"])  # Release 0.3 wrote the second.
def test_a_subclass_with_a_schedule_resumes_its_own_variable(role, shape, path, monkeypatch):
    monkeypatch.setattr(WithOwnVariable, "shape", shape)
    model = compiled(scheduled(WithOwnVariable))
    model.optimizer.extra.assign(np.full(shape, 7))
    with monkeypatch.context() as patch:
        patch.setattr(state_dict, "_role_of", lambda _, position: ("iteration", role)[position])
        model.save_weights(path)
    resumed = compiled(scheduled(WithOwnVariable), built=False)
    resumed.load_weights(path)
    resumed.fit(*regression_data(8), initial_epoch=1, epochs=2, verbose=0)
    assert np.all(resumed.optimizer.extra.numpy() == 7)


def test_a_subclass_variable_is_not_loaded_as_the_learning_rate(path):
    model = compiled(scheduled(WithOwnVariable))
    model.optimizer.extra.assign(7)
    model.save_weights(path)
    other = compiled(fo.FusedAdam(0.5))
    other.load_weights(path)
    assert float(other.optimizer.learning_rate) == 0.5


def test_state_that_lacks_a_subclass_variable_is_skipped_whole(path):
    model = compiled(fo.FusedAdam())
    model.optimizer.iterations.assign(5)
    model.save_weights(path)
    other = compiled(WithOwnVariable())
    with pytest.warns(UserWarning, match="lacks the state tensor 'variable_2'"):
        other.load_weights(path)
    assert int(other.optimizer.iterations) == 0
