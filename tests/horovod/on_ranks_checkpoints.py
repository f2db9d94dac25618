"""Two ranks save first. Later jobs, of other sizes, run the tests that resume."""

import json
import os
import resource
import shutil

import keras
import numpy as np
import pytest

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from tests import released
from tests.helpers import ROOT, assert_close, assert_same_bits, regression_data, rows, snapshot
from tests.horovod.on_rank import FOLDER, RANK, SIZE, barrier
from tf_fusedopt._keras.checkpoint import files

OPTIMIZERS = {
    "lamb": lambda: fo.LossScaleOptimizer(
        fo.DistributedFusedLAMB(0.01, alignment=4, gradient_accumulation_steps=2), 4.0, 2
    ),
    "dgc": lambda: fo.DGCMomentum(0.05, sparsity=0.8, min_size=20, use_ema=True),
    "stock": lambda: keras.optimizers.Adam(0.01, gradient_accumulation_steps=2),
}


def compiled(kind, random=False, width=7):
    """With `random` it has state that differs between ranks outside the optimizer too."""
    keras.utils.set_random_seed(0)
    extras = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.3, seed=RANK)] * random
    hidden = keras.layers.Dense(width, "tanh", dtype="bfloat16" if random else None)
    model = keras.Sequential([keras.Input((6,)), hidden, *extras, keras.layers.Dense(2)])
    model.compile(hvd.DistributedOptimizer(OPTIMIZERS[kind]()), "mse", run_eagerly=True)
    return model


def train(model, steps):
    x, y = regression_data(12 * 8)
    for step in steps:
        batch = slice(12 * step + RANK, 12 * step + 12, SIZE)
        model.train_on_batch(x[batch], y[batch])
    return snapshot(model.variables, model.optimizer.variables)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_bit_for_bit_inside_a_window(kind):
    original, resumed = compiled(kind, random=True), compiled(kind, random=True)
    train(original, range(3))
    hvd.save_checkpoint(original, FOLDER / "exact", extra={"step": 3})
    assert hvd.restore_checkpoint(resumed, FOLDER / "exact") == {"step": 3}
    assert_same_bits(train(resumed, range(3, 6)), train(original, range(3, 6)))
    assert len(os.listdir(FOLDER / "exact")) == 1
    barrier()


@pytest.mark.filterwarnings("error::UserWarning")
def test_masters_marks_and_groups_are_saved_once_and_resume_at_any_compiled_rate():
    def embedding(rate):
        keras.utils.set_random_seed(0)
        table = keras.layers.Embedding(4, 2, dtype="bfloat16")
        model = keras.Sequential([keras.Input((1,), dtype="int32"), table])
        inner = fo.FusedAdamW(rate, 0.5, lazy=True, gradient_accumulation_steps=2)
        inner.add_group(model.weights, learning_rate_scale=rate)
        model.compile(hvd.DistributedOptimizer(inner), "mse")
        return model

    def step(model, row):
        model.optimizer.apply([rows([row], [[1, 2]])], model.weights)
        return snapshot(model.weights, model.optimizer.variables)

    model, resumed, directory = embedding(0.1), embedding(0.7), FOLDER / "listed"
    *_, before = (step(model, RANK) for _ in range(3))
    hvd.broadcast_variables(model.optimizer.variables, 0)  # Each rank keeps its own marks.
    hvd.save_checkpoint(model, directory)
    hvd.restore_checkpoint(resumed, directory)
    assert_same_bits([*resumed.weights, *resumed.optimizer.variables], before)
    assert_same_bits(step(resumed, 3), step(model, 3))

    with np.load(latest(directory) / "rank-0.npz") as arrays:
        by_position = [name for name in arrays if name.startswith("optimizer_")]
        assert {"optimizer0_master_0", "optimizer0_marks_0_replica_0"} < set(arrays)
    assert len(by_position) == 5  # The count, the rate, the accumulator and two moments.


def save_for_other_worlds(folder):
    lamb, dgc = compiled("lamb"), compiled("dgc")
    for model, name in ((lamb, "lamb"), (dgc, "dgc")):
        train(model, range(3))
        hvd.save_checkpoint(model, folder / name)
    means = [hvd.allreduce(slot) for slot in dgc.optimizer.variables[-8:]]
    weights = train(lamb, range(3, 6))[:4]
    if RANK == 0:
        np.savez(folder / "expected.npz", *weights, *means)


def test_saves_for_other_worlds():
    save_for_other_worlds(FOLDER)


@pytest.mark.long
@pytest.mark.parametrize(
    "folder", [FOLDER, ROOT / "tests/data/format_1/ranks"], ids=["new", "format_1"]
)
@pytest.mark.ranks(1, 3)
@pytest.mark.after("on_ranks_checkpoints.py::test_saves_for_other_worlds[on2]")
def test_resumes_from_two_ranks(folder):
    """The second folder holds the output of `save_for_other_worlds`. It is never written again."""
    expected = list(np.load(folder / "expected.npz").values())
    lamb, dgc = compiled("lamb"), compiled("dgc")
    hvd.restore_checkpoint(lamb, folder / "lamb")
    hvd.restore_checkpoint(dgc, folder / "dgc")
    assert_close(train(lamb, range(3, 6))[:4], expected[:4])
    assert_close(dgc.optimizer.variables[-8:], expected[4:])


@pytest.mark.sweep(1)
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", [*released.SPREAD, "int8"])
def test_resumes_what_release_0_2_saved(name, tmp_path):
    run, folder = (
        (released.RUNS | released.SPREAD)[name],
        released.unpacked(tmp_path) / "ranks" / name,
    )
    model = released.compiled(run, wrap=hvd.DistributedOptimizer)
    hvd.restore_checkpoint(model, folder)
    hvd.save_checkpoint(model, FOLDER / f"again_{name}")
    released.assert_goes_on(model, run, folder / str(RANK), RANK)
    hvd.restore_checkpoint(model, FOLDER / f"again_{name}")
    released.assert_goes_on(model, run, folder / str(RANK), RANK)


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_script_decides_the_format_the_shards_and_the_groups():
    def started(pattern, **options):
        optimizer = released.adamw(**options)(None)
        optimizer.add_group(var_names=pattern, learning_rate_scale=0)
        run = released.Run(lambda model: optimizer, 128, "bfloat16")
        return released.compiled(run, wrap=hvd.DistributedOptimizer), run

    narrow = {"state_dtype": "int8", "master_weights": "remainder"}
    (source, run), (whole, _) = started("head/", shard_state=True, **narrow), started("bias")
    released.train(source, run, range(2), RANK)
    source.optimizer.weight_decay = 0.5
    hvd.save_checkpoint(source, FOLDER / "narrow")
    assert sum(each.stat().st_size for each in FOLDER.glob("narrow/*/*.npz")) < 8 * 128**2
    hvd.restore_checkpoint(whole, FOLDER / "narrow")
    assert whole.optimizer.weight_decay == 0.5
    assert whole.optimizer.summary(None).splitlines()[3].endswith("rate x0, decay x1")
    hvd.save_checkpoint(whole, FOLDER / "whole")
    again, _ = started("head/", shard_state=True, **narrow)
    hvd.restore_checkpoint(again, FOLDER / "whole")
    assert_same_bits(again.optimizer.variables, source.optimizer.variables)


def latest(directory):
    return files.folder_of(directory, files.complete(directory)[-1])


@pytest.fixture
def saved(request):
    """A model that has trained on since its checkpoint, the directory, and the folder in it."""
    model, directory = compiled("dgc"), FOLDER / request.node.name
    train(model, range(1))
    hvd.save_checkpoint(model, directory)
    train(model, range(1, 2))
    return model, directory, latest(directory)


def test_a_full_disk_on_one_rank_leaves_the_last_checkpoint(saved):
    model, directory, folder = saved
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300 if RANK == 1 else limits[0], limits[1]))
    try:
        with pytest.raises(OSError, match=r"Cannot save .* on rank 1: .*File too large"):
            hvd.save_checkpoint(model, directory)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    hvd.restore_checkpoint(model, directory)
    assert (int(model.optimizer.iterations), os.listdir(directory)) == (1, [folder.name])


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[data.index(b"NUMPY") + 140] ^= 1
    path.write_bytes(data)


def from_the_future(path):
    path.write_text(json.dumps({**json.loads(path.read_text()), "format_version": 3}))


def swap_the_ranks(path):
    """With a manifest that agrees on the sizes, as it does where the ranks hold equally much."""
    first, manifest = path.with_name("rank-0.npz"), path.with_name("manifest.json")
    data, fields = first.read_bytes(), json.loads(manifest.read_text())
    first.write_bytes(path.read_bytes()), path.write_bytes(data)
    manifest.write_text(json.dumps({**fields, "sizes": fields["sizes"][::-1]}))


DAMAGE = {
    "swapped": ("rank-1.npz", swap_the_ranks, OSError, "rank-0.npz is not the file that rank 0"),
    "truncated": (
        "rank-1.npz",
        lambda path: os.truncate(path, 99),
        OSError,
        "rank-1.npz is damaged",
    ),
    "missing": ("rank-1.npz", os.remove, FileNotFoundError, "rank-1.npz is missing"),
    "flipped": ("rank-1.npz", flip_a_byte, OSError, "on rank 1: .*rank-1.npz is damaged"),
    "manifest": ("manifest.json", lambda path: os.truncate(path, 9), OSError, "json is damaged"),
    "later": ("manifest.json", from_the_future, ValueError, "Upgrade tf_fusedopt"),
    "gone": ("", shutil.rmtree, FileNotFoundError, "no complete checkpoint"),
}


@pytest.mark.sweep(1)
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_failed_restore_raises_everywhere_and_changes_nothing(saved, damage):
    (model, directory, folder), (name, harm, error, message) = saved, DAMAGE[damage]
    barrier()
    if RANK == 0:
        harm(folder / name)
    barrier()
    before = train(model, ())
    with pytest.raises(error, match=message):
        hvd.restore_checkpoint(model, directory)
    assert_same_bits(train(model, ()), before)


def test_a_ranks_file_from_an_older_save(saved):
    model, directory, folder = saved
    hvd.save_checkpoint(model, directory)
    older = (latest(directory) / "rank-1.npz").read_bytes()
    train(model, range(2, 3))
    hvd.save_checkpoint(model, directory)
    folder = latest(directory)
    if RANK == 1:
        (folder / "rank-1.npz").write_bytes(older)
    barrier()
    before = train(model, range(3, 4))
    with pytest.raises(OSError, match=f"{folder.name}/rank-1.npz is not the file that rank 1"):
        hvd.restore_checkpoint(model, directory)
    assert_same_bits(train(model, ()), before)


def test_a_link_to_another_runs_checkpoint_goes_alone(saved):
    model, directory, folder = saved
    new_run = FOLDER / "linked"
    if RANK == 0:
        new_run.mkdir()
        (new_run / folder.name).symlink_to(folder)
    hvd.restore_checkpoint(model, new_run)
    hvd.save_checkpoint(model, new_run)
    assert os.listdir(new_run) == ["tf_fusedopt-000002"]
    hvd.restore_checkpoint(model, directory)


def test_optimizers_that_only_the_model_or_only_the_checkpoint_holds():
    model = compiled("dgc")
    model.layers[0].own = fo.FusedSGD(0.1, 0.9)
    model.layers[0].own.apply([np.ones(7)], [model.layers[0].bias])
    with pytest.warns(UserWarning, match=r"lacks the model's `layer_\d.own`"):
        hvd.restore_checkpoint(model, ROOT / "tests/data/format_1/ranks/dgc")
    assert (int(model.optimizer.iterations), int(model.layers[0].own.iterations)) == (3, 1)
    hvd.save_checkpoint(model, FOLDER / "nested")
    other = compiled("dgc")
    with pytest.warns(UserWarning, match=r"`layer_\d.own`, which the model lacks"):
        hvd.restore_checkpoint(other, FOLDER / "nested")
    other.layers[0].own = fo.FusedSGD(0.1, 0.9)
    hvd.restore_checkpoint(other, FOLDER / "nested")
    assert_same_bits(other.layers[0].own.variables, model.layers[0].own.variables)


def test_the_moments_of_other_layers_of_the_same_shape():
    def with_frozen(layer):
        model = keras.Sequential([keras.Input((2,)), *(keras.layers.Dense(2) for _ in range(2))])
        model.layers[layer].trainable = False
        model.compile(hvd.DistributedOptimizer(fo.FusedAdam()), "mse")
        return model

    hvd.save_checkpoint(with_frozen(0), FOLDER / "alike")
    with pytest.raises(ValueError, match=r"weights \[2, 3\], and now trains \[0, 1\]"):
        hvd.restore_checkpoint(with_frozen(1), FOLDER / "alike")


def test_another_models_checkpoint(saved):
    _, directory, _ = saved
    with pytest.raises(
        ValueError, match=r"weight_0 was float32 \(6, 7\), and is now float32 \(6, 8\)"
    ):
        hvd.restore_checkpoint(compiled("dgc", width=8), directory)
    with pytest.raises(ValueError, match="the optimizer was DGCMomentum, and is now Adam"):
        hvd.restore_checkpoint(compiled("stock"), directory)
    with pytest.raises(ValueError, match="built and compiled"):
        hvd.save_checkpoint(keras.Sequential([keras.layers.Dense(1)]), directory)


def test_the_shards_of_other_trainable_variables():
    def with_frozen(layer):
        model = compiled("lamb")
        model.layers[layer].trainable = False
        model.compile(hvd.DistributedOptimizer(fo.DistributedFusedLAMB()), "mse")
        return model

    hvd.save_checkpoint(with_frozen(0), FOLDER / "frozen")
    with pytest.raises(ValueError, match="another variable's moments"):
        hvd.restore_checkpoint(with_frozen(1), FOLDER / "frozen")
