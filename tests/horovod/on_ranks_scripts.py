"""Scripts of the shapes that people write."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from tests.helpers import assert_close, assert_same_bits, regression_data, small_model, snapshot
from tests.horovod.on_rank import (
    BATCH,
    FOLDER,
    RANK,
    SIZE,
    assert_alike_on_all_ranks,
    fit_shard,
    fit_whole,
    randomize,
    without_input,
)
from tf_fusedopt.horovod import _collectives


@pytest.mark.sweep(1)
@pytest.mark.parametrize("cls", [fo.FusedScheduleFreeAdamW, keras.optimizers.Adam])
def test_a_sequential_without_input(cls):
    expected, model = without_input(0), without_input(RANK)
    expected.build((None, 6))
    expected.compile(cls(0.01), "mse", run_eagerly=True)
    fit_whole(expected)
    fit_shard(model, hvd.DistributedOptimizer(cls(0.01)))
    assert_close(model.weights, expected.weights)
    assert_alike_on_all_ranks([*model.weights, *model.optimizer.variables])


@pytest.mark.sweep(1)
@pytest.mark.parametrize("cls", [fo.FusedSGD, keras.optimizers.SGD])
def test_a_sequential_without_input_in_a_custom_loop(cls):
    model, optimizer = without_input(RANK), hvd.DistributedOptimizer(cls(0.1, 0.9))

    @tf.function(autograph=False)
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(tf.fill([1, 6], RANK + 1.0)) ** 2)
        optimizer.apply(tape.gradient(loss, model.weights), model.weights)

    step()
    with pytest.raises(tf.errors.InvalidArgumentError, match="differ in their weights"):
        step()
    hvd.broadcast_variables([*model.variables, *optimizer.variables], 0)
    step()
    assert_alike_on_all_ranks([*model.weights, *optimizer.variables])


class GAN(keras.Model):
    def __init__(self, seed=0, **options):
        super().__init__(**options)
        self.generator, self.discriminator = without_input(seed), without_input(seed + 9, 1)

    def compile(self, d_optimizer, g_optimizer, **options):
        super().compile(**options)
        self.d_optimizer, self.others = d_optimizer, {"generator": (g_optimizer,)}

    @property
    def both(self):
        return self.d_optimizer, *self.others["generator"]

    def get_compile_config(self):
        return {"both": keras.saving.serialize_keras_object(list(self.both))}

    def compile_from_config(self, config):
        self.compile(*keras.saving.deserialize_keras_object(config["both"]), run_eagerly=True)
        built(self)
        for optimizer, part in zip(self.both, (self.discriminator, self.generator), strict=True):
            optimizer.build(part.trainable_weights)

    def train_step(self, data):
        noise, real = data
        for optimizer, part, target in zip(
            self.both, (self.discriminator, self.generator), (0, 1), strict=True
        ):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self.discriminator(self.generator(noise)) - target) ** 2)
                loss += tf.reduce_mean((self.discriminator(real) - 1) ** 2)
                scaled = optimizer.scale_loss(loss)
            optimizer.apply(tape.gradient(scaled, part.trainable_weights), part.trainable_weights)
        return {"loss": loss}

    def state(self):
        return snapshot(self.weights, *(each.variables for each in self.both))


def gan(seed, wrap=hvd.DistributedOptimizer, eager=True):
    model = GAN(seed)
    optimizers = fo.LossScaleOptimizer(fo.FusedAdam(0.01), 4.0, 3), keras.optimizers.SGD(0.1, 0.9)
    model.compile(*map(wrap, optimizers), run_eagerly=eager)
    return model


def built(model):
    model.generator.build((None, 6)), model.discriminator.build((None, 2))
    model.built = True
    return model


@pytest.mark.long
@pytest.mark.filterwarnings("error:.*drift apart", "error:The checkpoint")
def test_a_gan_trains_and_resumes_with_both_optimizers():
    data, folder = regression_data(2 * BATCH), FOLDER / "gan"
    expected, model = gan(0, wrap=lambda each: each), gan(RANK, eager=False)
    fit_whole(expected, data=data)
    fit_shard(model, data=data, callbacks=[hvd.callbacks.Checkpoint(folder)])
    assert_close(model.state(), expected.state())
    assert_alike_on_all_ranks(model.state())

    resumed = gan(5)
    hvd.restore_checkpoint(resumed, folder)
    assert_same_bits(resumed.state(), model.state())
    fit_whole(expected, data=data)
    fit_shard(resumed, data=data)
    assert_close(resumed.state(), expected.state())


def test_the_optimizers_of_a_built_gan_are_restored():
    model, resumed = built(gan(0)), built(gan(5))
    warm_up = hvd.callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=2)
    fit_shard(model, data=regression_data(BATCH), callbacks=[warm_up])
    assert_close([each.learning_rate for each in model.both], [0.0075, 0.075])
    hvd.save_checkpoint(model, FOLDER / "built")
    hvd.restore_checkpoint(resumed, FOLDER / "built")
    assert_same_bits(resumed.state(), model.state())


def test_a_gan_that_rank_0_alone_has_loaded():
    data, path = regression_data(BATCH), FOLDER / "gan.keras"
    expected, model = built(gan(0, wrap=lambda each: each)), built(gan(RANK))
    fit_whole(expected, data=data)
    if RANK == 0:
        expected.save(path)
        model = hvd.load_model(path, custom_objects={"GAN": GAN})
    fit_shard(model, data=data)
    fit_whole(expected, data=data)
    assert_close(model.state(), expected.state())


@pytest.mark.long
def test_layers_thaw_by_compiling_again():
    def phase(model, thawed, optimizer):
        model.layers[0].trainable = thawed
        model.compile(optimizer, "mse", run_eagerly=True)
        return model

    expected, model, folder = small_model(), randomize(small_model()), FOLDER / "thawed"
    for thawed in (False, True):
        fit_whole(phase(expected, thawed, fo.FusedAdam(0.01)))
        fit_shard(phase(model, thawed, hvd.DistributedOptimizer(fo.FusedAdam(0.01))))
        assert_close(model.weights, expected.weights)
    assert_alike_on_all_ranks(model.weights)
    hvd.save_checkpoint(model, folder)
    with pytest.raises(ValueError, match="another model or optimizer"):
        hvd.restore_checkpoint(
            phase(model, False, hvd.DistributedOptimizer(fo.FusedAdam())), folder
        )


@pytest.mark.long
def test_layers_thaw_by_their_groups_scale():
    def compiled(model, wrap=hvd.DistributedOptimizer, eager=True):
        optimizer = wrap(fo.FusedAdamW(0.01, 0.1))
        optimizer.add_group(model.layers[0].weights, learning_rate_scale=0)
        model.compile(optimizer, "mse", run_eagerly=eager)
        return model

    expected = compiled(small_model(), lambda each: each)
    model, start = compiled(randomize(small_model()), eager=False), snapshot(expected.weights)
    fit_whole(expected), fit_shard(model)
    assert_same_bits(model.weights[:2], start[:2])
    for each in (expected, model):
        each.optimizer.groups[0].learning_rate_scale = 1
    fit_whole(expected), fit_shard(model)
    assert_close(model.weights, expected.weights)
    assert np.all(model.weights[0].numpy() != start[0])

    hvd.save_checkpoint(model, FOLDER / "group")
    resumed = compiled(small_model())
    hvd.restore_checkpoint(resumed, FOLDER / "group")
    fit_whole(expected), fit_shard(resumed)
    assert_close(resumed.weights, expected.weights)


@pytest.mark.long
def test_a_cell_is_interrupted_in_the_broadcast_and_in_an_epoch(monkeypatch):
    def interrupt(*_, **__):
        monkeypatch.undo()
        raise KeyboardInterrupt

    expected, model = without_input(0), without_input(RANK)
    expected.compile(fo.FusedAdam(0.01), "mse", run_eagerly=True)
    model.compile(hvd.DistributedOptimizer(fo.FusedAdam(0.01)), "mse")
    x, y = regression_data(BATCH)
    monkeypatch.setattr(_collectives, "on_device", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit_shard(model)
    model.train_on_batch(x[RANK::SIZE], y[RANK::SIZE])  # The broadcast is still due.
    with pytest.raises(KeyboardInterrupt):
        stop = keras.callbacks.LambdaCallback(on_train_batch_end=interrupt)
        fit_shard(model, data=(x, y), callbacks=[stop], epochs=9)
    fit_shard(model, data=(x, y))
    fit_whole(expected, data=(x, y), epochs=3)
    assert int(model.optimizer.iterations) == 3
    assert_close(model.weights, expected.weights)
    assert_alike_on_all_ranks([*model.weights, *model.optimizer.variables])


@pytest.mark.sweep(1)
@pytest.mark.filterwarnings("error:.*built for no variables")
@pytest.mark.parametrize("cls", [fo.FusedAdam, keras.optimizers.Adam])
def test_training_goes_on_from_a_legacy_h5_model(cls):
    expected, path, data = small_model(), FOLDER / f"legacy{RANK}.h5", regression_data(BATCH)
    expected.compile(cls(0.01), keras.losses.MeanSquaredError(), run_eagerly=True)
    fit_whole(expected, data=data)
    expected.save(path)
    with pytest.warns(UserWarning, match="Load such a model with `hvd.load_model`"):
        hvd.DistributedOptimizer(keras.saving.load_model(path).optimizer)
    model = hvd.load_model(path)
    model.run_eagerly = True
    fit_whole(expected, data=data), fit_shard(model, data=data)
    assert_close(model.weights, expected.weights)


def test_a_legacy_h5_model_with_a_shard_names_the_way_to_resume():
    model, path = small_model(), FOLDER / f"shard{RANK}.h5"
    optimizer = hvd.DistributedOptimizer(fo.DistributedFusedLAMB(alignment=4))
    model.compile(optimizer, keras.losses.MeanSquaredError())
    optimizer.build(model.weights)
    model.save(path)
    with pytest.warns(UserWarning, match="starts afresh.*hvd.save_checkpoint"):
        loaded = hvd.load_model(path)
    loaded.run_eagerly = True
    fit_shard(loaded, data=regression_data(BATCH))
    assert int(loaded.optimizer.iterations) == 1
