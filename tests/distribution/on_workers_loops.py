"""Custom loops on two workers."""

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.distribution import dgc_scenario, sharding_scenario
from tests.distribution.worlds import workers
from tests.helpers import assert_close, assert_same_bits, awaited_by
from tf_fusedopt._distributed.world import communicator_under

STEPS, SAVED_AT, BATCH = 8, 5, 8
VOTES = 2500


class Job:
    def __init__(self, strategy):
        self.strategy = strategy
        with strategy.scope():
            keras.utils.set_random_seed(0)
            self.model = keras.Sequential(
                [
                    keras.Input((2,), dtype="int32"),
                    keras.layers.Embedding(40, 3),
                    keras.layers.Flatten(),
                    keras.layers.Dense(1, kernel_regularizer="l2"),
                ]
            )
            options = {"lazy": True, "global_clipnorm": 0.5, "gradient_accumulation_steps": 2}
            self.optimizer = fo.LossScaleOptimizer(
                fo.FusedAdamW(0.01, 0.1, epsilon=1e-3, implementation="native", **options)
            )
            self.model.compile(self.optimizer)
            self.optimizer.build(self.model.trainable_weights)
        self.checkpoint = tf.train.Checkpoint(model=self.model, optimizer=self.optimizer)
        self._step = tf.function(lambda *batch: strategy.run(self._replica_step, batch))

    def _replica_step(self, x, y):
        context = tf.distribute.get_replica_context()
        own = slice(context.replica_id_in_sync_group, None, context.num_replicas_in_sync)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((self.model(x[own]) - y[own]) ** 2) / BATCH
            loss += tf.nn.scale_regularization_loss(self.model.losses)
            loss = self.optimizer.scale_loss(loss)
        weights = self.model.trainable_weights
        self.optimizer.apply(tape.gradient(loss, weights), weights)

    def train(self, steps):
        for step in steps:
            random = np.random.default_rng(step)
            x, y = random.integers(0, 40, (BATCH, 2)), random.normal(size=(BATCH, 1))
            if step == 2:
                y[-1] = np.inf  # On the last replica only.
            self._step(tf.constant(x, tf.int32), tf.constant(y, tf.float32))
        return self.model.get_weights()


def test_a_loop_matches_one_device_and_resumes():
    strategy, folder = workers().strategy, workers().folder
    rank = strategy.cluster_resolver.task_id
    job = Job(strategy)
    job.train(range(SAVED_AT))
    job.checkpoint.write(str(folder / f"checkpoint{rank}"))
    job.model.save_weights(folder / f"{rank}.weights.h5")
    final = job.train(range(SAVED_AT, STEPS))

    resumed = Job(strategy)
    resumed.checkpoint.read(str(folder / f"checkpoint{rank}")).assert_consumed()
    assert_same_bits(resumed.train(range(SAVED_AT, STEPS)), final)
    resumed.model.load_weights(folder / f"{rank}.weights.h5")
    assert_same_bits(resumed.train(range(SAVED_AT, STEPS)), final)

    with pytest.warns(UserWarning, match="lacks those of the other workers"):
        resumed.checkpoint.read(str(folder / f"checkpoint{1 - rank}"))
    assert_same_bits(resumed.train(range(SAVED_AT - 1, STEPS)), final)
    with pytest.warns(UserWarning, match="lacks those of the other workers"):
        resumed.model.load_weights(folder / f"{1 - rank}.weights.h5")
    assert_same_bits(resumed.train(range(SAVED_AT - 1, STEPS)), final)
    workers().assert_alike(resumed.model.weights)
    alone = Job(tf.distribute.get_strategy())
    assert_close(final, alone.train(range(STEPS)))
    assert int(alone.optimizer.skipped_steps) == 1


def test_dgc(monkeypatch):
    # This strategy cannot create a bfloat16 variable.
    monkeypatch.setattr(dgc_scenario.SPECS[1], "dtype", "float16")
    dgc_scenario.check_dgc(dgc_scenario.OPTIONS["plain"], strategy=workers().strategy)


def test_sharded_state():
    # Its broadcast also crashes on an empty variable that starts from a NumPy array.
    specs = [s for s in sharding_scenario.SPECS if s.dtype != "bfloat16" and all(s.shape)]
    options, strategy = sharding_scenario.OPTIONS["global"], workers().strategy
    sharding_scenario.check_sharded(options, strategy=strategy, specs=specs, rule="adam")


@pytest.mark.long
def test_votes_leave_nothing_behind():
    world = workers()
    communicator = communicator_under(world.strategy)

    def memory_after(votes):
        for number in range(votes):
            own = number + world.process
            assert communicator.maximum([own, -own, 0, 0]) == [number + 1, -number, 0, 0]
        return psutil.Process().memory_info().rss

    before = memory_after(VOTES)
    grown = memory_after(VOTES) - before
    assert max(world.of_each_process(grown)) < 200 * VOTES  # A record takes 1,000 bytes.
    for length in (3, 30, 3):  # The keys of texts recur too.
        assert communicator.all_gather_json("a" * length * world.process) == ["", "a" * length]


@pytest.mark.ranks(4)
def test_a_failed_check_waits_for_the_collectives_of_every_local_replica():
    """An error cancels the worker's whole step. Its peers would then wait for ever."""
    strategy = workers().strategy
    with strategy.scope():
        weight, optimizer = tf.Variable(tf.ones(3)), fo.FusedSGD()
        optimizer.build([weight])
    step = tf.function(lambda: strategy.run(lambda: optimizer.apply([weight + 0], [weight])))
    operations = step.get_concrete_function().graph.get_operations()
    collectives = {op for op in operations if op.type.startswith("Collective")}
    checks = [awaited_by(op) & collectives for op in operations if op.type == "Assert"]
    assert len(collectives) == 2
    assert checks and all(before == collectives for before in checks)
