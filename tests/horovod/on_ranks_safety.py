"""What would let the ranks drift apart either works, or is refused on every rank."""

import functools

import horovod.tensorflow
import horovod.tensorflow.keras as horovods_own
import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from tests.helpers import (
    assert_close,
    assert_same_bits,
    regression_data,
    rows,
    small_model,
    snapshot,
)
from tests.horovod.on_rank import (
    BATCH,
    FOLDER,
    RANK,
    SIZE,
    assert_alike_on_all_ranks,
    barrier,
    fit_shard,
    fit_whole,
    randomize,
)
from tf_fusedopt._backends import library
from tf_fusedopt.horovod import _collectives


def test_the_ranks_have_different_instruction_sets():
    assert RANK == 0 or library.load().instruction_set == "baseline"


def test_an_overflow_on_one_rank_under_dgc():
    keras.config.set_dtype_policy("mixed_float16")
    x, y = regression_data(4 * BATCH)
    x, y = x / 10, y / 100
    x[BATCH + 1] = np.inf
    model = randomize(small_model("l2"))
    fit_shard(model, hvd.DistributedOptimizer(fo.DGCMomentum()), data=(x, y))
    assert type(model.optimizer) is fo.LossScaleOptimizer
    assert (int(model.optimizer.iterations), float(model.optimizer.dynamic_scale)) == (3, 2**14)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    assert_alike_on_all_ranks(model.weights)


@pytest.mark.parametrize("cls", [fo.FusedSGD, keras.optimizers.SGD])
def test_keras_loss_scaling_is_replaced_inside_and_refused_outside(cls):
    replaced = hvd.DistributedOptimizer(keras.optimizers.LossScaleOptimizer(cls(), 8.0))
    assert (type(replaced), float(replaced.dynamic_scale)) == (fo.LossScaleOptimizer, 8)
    outside = keras.optimizers.LossScaleOptimizer(hvd.DistributedOptimizer(cls()))
    with pytest.raises(ValueError, match="one rank's gradients alone"):
        outside.apply([tf.ones(1)], [keras.Variable([1.0])])


def test_xla_around_a_step_that_was_traced_without_it():
    weight, optimizer = tf.Variable([1.0]), hvd.DistributedOptimizer(fo.FusedSGD())
    step = tf.function(lambda: optimizer.apply([tf.ones(1)], [weight])).get_concrete_function()
    with pytest.raises(tf.errors.InvalidArgumentError, match="jit_compile_False"):
        tf.function(lambda: step(), jit_compile=True)()


def narrow_model():
    return small_model(dtype="bfloat16")


@pytest.mark.long
@pytest.mark.parametrize(
    "make",
    [
        lambda: fo.LossScaleOptimizer(fo.FusedAdamW(0.01, 0.5), 4.0, 3),
        lambda: keras.optimizers.SGD(0.01, 0.9),
    ],
)
def test_a_model_loaded_on_rank_0_alone(make):
    path = FOLDER / f"{make().name}.keras"
    fused = isinstance(make(), fo.LossScaleOptimizer)
    build = narrow_model if fused else small_model
    expected, optimizer = build(), make()
    if fused:
        optimizer.exclude_from_weight_decay(var_names=["kernel"])
    fit_whole(expected, optimizer)
    optimizer.learning_rate = 0.02
    if RANK == 0:
        expected.save(path)
        model = hvd.load_model(path)
    else:
        model = randomize(build())
        model.compile(hvd.DistributedOptimizer(make()), "mse")
    # Each rank has the whole batch, so that even bfloat16 gradients are the same.
    doubled = [np.repeat(each, 2, axis=0) for each in regression_data(4 * BATCH)]
    fit_shard(model, data=doubled)
    fit_whole(expected, batch=BATCH // 2)
    assert_close(model.weights, expected.weights)
    assert_alike_on_all_ranks([*model.weights, *model.optimizer.variables])


@pytest.mark.long
def test_dgc_loaded_on_rank_0_alone_says_what_it_lacks():
    def compiled():
        model = randomize(small_model())
        model.compile(hvd.DistributedOptimizer(fo.DGCMomentum(sparsity=0.8, min_size=20)), "mse")
        return model

    saved, path = compiled(), FOLDER / "dgc.keras"
    fit_shard(saved)
    model = compiled()
    if RANK == 0:
        saved.save(path)
        with pytest.warns(UserWarning, match="lacks the others' error feedback"):
            model = hvd.load_model(path)
    fit_shard(model)
    assert int(model.optimizer.iterations) == 8
    assert_alike_on_all_ranks(model.weights)


@pytest.mark.long
@pytest.mark.parametrize("cls", [keras.optimizers.SGD, fo.FusedSGD])
def test_a_loaded_model_sums_as_the_saved_run_did(cls):
    model, path = small_model(), FOLDER / f"window{RANK}.keras"
    optimizer = hvd.DistributedOptimizer(cls(), op=hvd.Sum, backward_passes_per_step=2)
    fit_shard(model, optimizer, "eager")
    model.save(path)
    assert type(keras.saving.load_model(path).optimizer) is cls
    loaded = hvd.load_model(path)
    for each in (model, loaded):
        fit_shard(each)
    assert_same_bits(loaded.weights, model.weights)


@pytest.mark.parametrize("optimizer", [fo.FusedSGD(), fo.LossScaleOptimizer(fo.FusedSGD())])
def test_horovods_own_wrapper_is_refused(optimizer):
    with pytest.raises(TypeError, match=r"import tf_fusedopt\.horovod as hvd"):
        horovods_own.DistributedOptimizer(optimizer)


def test_a_forgotten_broadcast_of_a_new_head_is_noticed():
    weights = [keras.Variable([[1.0]]), keras.Variable([[float(RANK)] * 2])]
    optimizer = hvd.DistributedOptimizer(fo.FusedSGD(functools.partial(float, 0.1)))
    optimizer.apply([tf.ones(weight.shape) for weight in weights], weights)
    with pytest.raises(tf.errors.InvalidArgumentError, match="differ in their weights"):
        optimizer.apply([tf.ones(weight.shape) for weight in weights], weights)


@pytest.mark.long
@pytest.mark.parametrize("every", [1, 4])
@pytest.mark.parametrize("broadcasts", [False, True])
def test_local_updates_need_a_broadcast_by_their_second_update(every, broadcasts):
    weight = keras.Variable([[float(RANK)]])
    optimizer = hvd.DistributedOptimizer(fo.FusedSGD(exchange=fo.LocalUpdates(every)))
    step = tf.function(lambda: optimizer.apply([tf.ones([1, 1])], [weight]))

    def train():
        for number in range(4):
            step()
            if broadcasts and number == 0:
                hvd.broadcast_variables([weight, *optimizer.variables], 0)

    if broadcasts:
        train()
        assert_alike_on_all_ranks([weight])
    else:
        with pytest.raises(tf.errors.InvalidArgumentError, match="differ in their weights"):
            train()


@pytest.mark.long
@pytest.mark.ranks(3)
def test_a_rank_at_the_mean_of_the_others_steps_is_stopped_too():
    weight, optimizer = keras.Variable([1.0]), hvd.DistributedOptimizer(fo.FusedSGD())
    optimizer.apply([tf.ones(1)], [weight])
    optimizer.iterations.assign(129 + RANK)
    with pytest.raises(tf.errors.InvalidArgumentError, match="differ in their number of steps"):
        optimizer.apply([tf.ones(1)], [weight])


def test_wrapping_an_optimizer_whose_step_is_traced_already():
    model = small_model()
    fit_whole(model, fo.FusedSGD(), batch=BATCH // 2)
    model.optimizer = hvd.DistributedOptimizer(model.optimizer)
    fit_shard(model)
    assert_alike_on_all_ranks(model.weights)


def test_dgc_without_the_wrapper_is_refused():
    with pytest.raises(ValueError, match="would train alone"):
        fo.DGCMomentum().apply([tf.ones(1)], [tf.Variable([1.0])])


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        (
            {"shape": (3, 2)},
            r"variable 0: rank 0 has float32 \(2, 3\), and rank 1 has float32 \(3, 2\)",
        ),
        ({"sparsity": 0.5}, "`sparsity`.*same arguments"),
        ({"passes": 2}, "`gradient_accumulation_steps`"),
        ({"implementation": "portable"}, "arithmetic of variable 0.*same build, `implementation`"),
        ({"sparse": True}, "gradient at position 0: rank 0 has dense, and rank 1 has sparse"),
        ({"op": hvd.Sum}, "`op`"),
    ],
)
def test_ranks_that_differ_are_refused_at_the_first_step(difference, message):
    own = dict(difference if RANK else {})
    weight = tf.Variable(tf.ones(own.pop("shape", (2, 3))))
    gradient = rows([0], [[1, 1, 1]]) if own.pop("sparse", False) else tf.ones(weight.shape)
    options = {"backward_passes_per_step": own.pop("passes", 1), "op": own.pop("op", hvd.Average)}
    optimizer = hvd.DistributedOptimizer(fo.DGCMomentum(**own), **options)
    with pytest.raises(ValueError, match=message):
        tf.function(lambda: optimizer.apply([gradient], [weight]), autograph=False)()
    assert np.all(weight.numpy() == 1)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("cls", [fo.FusedSGD, keras.optimizers.SGD])
@pytest.mark.parametrize("fault", ["weights", "learning rate", "which variables"])
def test_ranks_that_come_apart_later_are_stopped(cls, fault):
    weights = [keras.Variable([[1.0]]), keras.Variable([1.0]), keras.Variable([1.0])]
    optimizer = hvd.DistributedOptimizer(cls())
    step = tf.function(lambda gradients: optimizer.apply(gradients, weights))
    gradients = [tf.ones([1, 1]), tf.ones(1), None]
    step(gradients)
    if RANK == 1 and fault == "weights":
        weights[0].assign([[5.0]])
    elif RANK == 1 and fault == "learning rate":
        optimizer.learning_rate = 0.5
    elif RANK == 1:
        gradients[1:] = None, tf.ones(1)
    before = snapshot(weights)
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"(their|on) {fault}"):
        step(gradients)
    assert_same_bits(weights, before)
    barrier()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"op": 2}, "`op`"),
        ({"backward_passes_per_step": 0}, "`backward_passes_per_step`"),
        ({"backward_passes_per_step": 2}, "not both"),
        ({"compression": "fp16"}, "`compression`"),
        ({"compression": hvd.Compression.fp16}, "DGCMomentum takes neither"),
        ({"op": hvd.Sum, "gradient_predivide_factor": 2}, "needs `op=hvd.Average`"),
    ],
)
def test_an_argument_that_cannot_be_honoured(options, message):
    with pytest.raises(ValueError, match=message):
        hvd.DistributedOptimizer(fo.DGCMomentum(gradient_accumulation_steps=2), **options)


def test_an_optimizer_is_wrapped_only_once():
    optimizer = hvd.DistributedOptimizer(fo.FusedSGD())
    with pytest.raises(ValueError, match="distributed already"):
        hvd.DistributedOptimizer(optimizer)


@pytest.mark.parametrize("shape", [(3,), (0,), (0, 2), (2, 2)])
def test_a_collective_of_a_constant_waits_for_the_step(shape):
    variable = tf.Variable(tf.ones(shape))

    @tf.function
    def gather():
        own = variable.read_value() if RANK else tf.ones(shape)
        return _collectives.call(horovod.tensorflow.allgather, own, "constant")

    for _ in range(2):
        assert gather().shape == (SIZE * shape[0], *shape[1:])
