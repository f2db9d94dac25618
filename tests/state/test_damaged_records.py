"""A header or a manifest that holds anything at all loads, or is refused with nothing changed."""

import json

import keras
import numpy as np
import pytest

import tf_fusedopt as fo
from tests.helpers import assert_same_bits, snapshot
from tests.state import fuzzing
from tf_fusedopt._keras.checkpoint.collective import restore_checkpoint, save_checkpoint


@pytest.mark.sweep("weights.h5-1", "checkpoint-3", "manifest-0")
@pytest.mark.parametrize(("route", "kind"), zip(fuzzing.ROUTES, [1, 2, 3, 0], strict=True))
def test_records_that_are_changed_at_random(route, kind, tmp_path):
    counts, faults = fuzzing.run(route, kind, range(25), tmp_path)
    assert faults == {}
    assert counts["loaded"] and counts["refused"]


def with_fields(**fields):
    return {"change_header": lambda data: json.dumps(json.loads(data) | fields).encode()}


def with_array(key, value):
    return {"change_array": lambda _: (key, lambda _: value)}


DAMAGES = {
    "`local_replicas` is 1000000000000": with_fields(local_replicas=10**12, replicas=10**12),
    "'master_0' cannot be int16": with_fields(formats={}),
    "does not account for its array 'exclusions'": with_fields(built=False),
    "lacks its array 'spans_replica_0'": with_fields(sharding=[1, 0, 128]),
    "'assigned' cannot be float64 of shape": with_array("assigned", np.zeros(3)),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_a_header_that_contradicts_its_arrays_changes_no_weight(message, tmp_path):
    path, model = tmp_path / "model.weights.h5", fuzzing.compiled(0, seed=1)
    source = fuzzing.compiled(0, is_built=False)
    source.optimizer.state_dtype = "float32"
    source.optimizer.build(source.weights)
    source.save_weights(path)
    fuzzing.rewrite(path, **DAMAGES[message])
    before = snapshot(model.weights, model.optimizer.variables)
    with pytest.raises(ValueError, match=f"is damaged.*{message}"), fuzzing.capped():
        model.load_weights(path)
    assert_same_bits(snapshot(model.weights, model.optimizer.variables), before)


def test_a_manifest_cannot_give_an_array_another_dtype(tmp_path):
    """The bits of a rate of 0.1 would be read as an integer near 10**9."""
    model = fuzzing.compiled(2)
    save_checkpoint(model, tmp_path)
    (path,) = tmp_path.glob("*/manifest.json")
    manifest = json.loads(path.read_text())
    manifest["description"]["optimizer_1"] = "int32 ()"
    path.write_text(json.dumps(manifest))
    with pytest.raises(OSError, match="optimizer_1 is stored as float32, and not as int32"):
        restore_checkpoint(model, tmp_path)


@pytest.mark.parametrize("shape", [[None, 10**9], "x"])
def test_a_manifest_cannot_build_a_model_that_its_files_could_not_hold(shape, tmp_path):
    def unbuilt():
        model = keras.Sequential([keras.layers.Dense(3)])
        model.compile(fo.FusedAdam(), "mse")
        return model

    source, model = unbuilt(), unbuilt()
    source.build((None, 2))
    save_checkpoint(source, tmp_path)
    (path,) = tmp_path.glob("*/manifest.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"build": {"input_shape": shape}}))
    with pytest.raises(ValueError, match=r"manifest is damaged|must be built"), fuzzing.capped():
        restore_checkpoint(model, tmp_path)
    assert model.weights == []
