"""A model or an optimizer of tf_keras is refused by name."""

import sys

import pytest
import tf_keras

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from tests.helpers import regression_data


@pytest.fixture
def model():
    model = tf_keras.Sequential([tf_keras.Input((6,)), tf_keras.layers.Dense(2)])
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, fo.LossScaleOptimizer])
def test_its_compile(model, wrap, monkeypatch):
    optimizer = wrap(fo.FusedAdam())
    with pytest.raises(ValueError, match="needs Keras 3"):
        model.compile(optimizer, "mse")
    monkeypatch.delitem(sys.modules, "tf_keras")
    assert str(optimizer) == repr(optimizer)


@pytest.mark.parametrize("wrap", [fo.LossScaleOptimizer, hvd.DistributedOptimizer])
@pytest.mark.parametrize("module", ["optimizers", "legacy"])
def test_its_optimizers(wrap, module):
    optimizers = tf_keras.optimizers.legacy if module == "legacy" else tf_keras.optimizers
    with pytest.raises(TypeError, match=r"Adam is of Keras 2.*needs Keras 3"):
        wrap(optimizers.Adam())


def test_its_model_with_our_callbacks(model, tmp_path):
    broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
    for callback in (fo.SwapEMAWeights(), fo.MultiWorkerBackup(tmp_path), broadcast):
        with pytest.raises(TypeError, match="needs Keras 3"):
            model.fit(*regression_data(), callbacks=[callback], verbose=0)


def test_its_model_in_a_checkpoint_or_an_elastic_state(model, tmp_path):
    for function in (hvd.save_checkpoint, hvd.restore_checkpoint):
        with pytest.raises(TypeError, match="needs Keras 3"):
            function(model, tmp_path)
    with pytest.raises(TypeError, match="needs Keras 3"):
        hvd.elastic.KerasState(model)
