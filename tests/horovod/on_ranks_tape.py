"""`DistributedGradientTape`. on_ranks_combinations.py trains with it."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from tests.distribution.xla_scenarios import OnlyUnderXla
from tests.helpers import assert_close, in_mode, small_model
from tests.horovod.on_rank import RANK, SIZE, assert_alike_on_all_ranks, fit_shard, fit_whole
from tests.horovod.on_ranks_xla import NOTICE

pytestmark = pytest.mark.ranks(2, 3)
FACTORS = np.arange(1.0, SIZE + 1)


def recorded(*sources, **options):
    """A tape, and a loss whose gradient is the rank's factor."""
    with tf.GradientTape(**options) as tape:
        tape.watch([each for each in sources if isinstance(each, tf.Tensor)])
        loss = (RANK + 1) * sum(map(tf.reduce_sum, sources))
    return tape, loss


@pytest.mark.sweep(4)
@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, FACTORS.mean()),
        ({"op": hvd.Sum, "compression": hvd.Compression.fp16}, FACTORS.sum()),
        ({"gradient_predivide_factor": 2.0, "groups": 2}, FACTORS.mean()),
        ({"op": hvd.Max}, FACTORS.max()),
    ],
    ids=["average", "compressed sum", "predivided", "max"],
)
def test_the_arguments_and_any_structure_of_sources(options, expected, mode):
    used, unused = keras.Variable([1.0, 2.0]), tf.Variable(1.0)

    def gradients():
        tape, loss = recorded(used)
        sources = {"used": used, "others": [unused]}
        return hvd.DistributedGradientTape(tape, **options).gradient(loss, sources)

    result = in_mode(mode, gradients)()
    assert result["others"] == [None]
    assert_close([result["used"]], [[expected] * 2])


@pytest.mark.sweep(1)
def test_a_persistent_tape_that_is_wrapped_first_and_watches_a_tensor():
    x, weight = tf.ones(2), tf.Variable(1.0)
    with hvd.DistributedGradientTape(tf.GradientTape(persistent=True)) as tape:
        tape.watch(x)
        loss = (RANK + 1) * tf.reduce_sum(x) * weight
    gradients = tape.gradient(loss, x), tape.gradient(loss, weight)
    assert_close(gradients, [[FACTORS.mean()] * 2, 2 * FACTORS.mean()])


@pytest.mark.sweep(2)
@pytest.mark.parametrize("as_dense", [False, True])
def test_sparse_gradients(as_dense):
    table = tf.Variable(tf.ones([SIZE + 1, 2]))

    @tf.function
    def gradient():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table, tf.range(RANK + 1)))
        return hvd.DistributedGradientTape(tape, sparse_as_dense=as_dense).gradient(loss, table)

    result = gradient()
    assert isinstance(result, tf.IndexedSlices) != as_dense
    assert_close([tf.convert_to_tensor(result)[:, 0]], [np.arange(SIZE, -1, -1) / SIZE])


@pytest.mark.sweep(1)
def test_two_tapes_over_sources_of_one_shape():
    first, second = tf.Variable([1.0]), tf.Variable([1.0])

    @tf.function
    def gradients():
        return [
            hvd.DistributedGradientTape(tape).gradient(loss, source)
            for source, (tape, loss) in (
                (first, recorded(first)),
                (second, recorded(second, second)),
            )
        ]

    for _ in range(10):
        assert_close(gradients(), [[FACTORS.mean()], [2 * FACTORS.mean()]])


@pytest.mark.sweep(1)
def test_local_sources():
    shared, local = tf.Variable(1.0), tf.Variable(1.0)
    tape, loss = recorded(shared, local)
    tape = hvd.DistributedGradientTape(tape)
    tape.register_local_source(local)
    [(_, own)], [(_, reduced)] = tape.get_local_and_global_gradients(loss, [shared, local])
    assert_close([own, reduced], [(RANK + 1) / SIZE, FACTORS.mean()])


@pytest.mark.sweep(4)
@pytest.mark.parametrize("cls", [fo.FusedSGD, keras.optimizers.SGD])
@pytest.mark.parametrize("clips", [False, True])
def test_gradients_are_never_reduced_twice(cls, clips):
    weight, optimizer = keras.Variable([1.0], name="w"), hvd.DistributedOptimizer(cls())
    tape, loss = recorded(weight)
    gradients = hvd.DistributedGradientTape(tape).gradient(loss, [weight])
    with pytest.raises(ValueError, match="has reduced the gradient of 'w'"):
        optimizer.apply(tf.clip_by_global_norm(gradients, 1.0)[0] if clips else gradients, [weight])
    assert_close([weight], [[1.0]])


@pytest.mark.sweep(1)
def test_ranks_that_differ_in_their_gradients_are_refused():
    sources = [tf.Variable(tf.ones([7])), tf.Variable(tf.ones([7]))]
    tape, loss = recorded(*sources[: 1 + bool(RANK)])
    with pytest.raises(ValueError, match="differ in the gradient at position 1"):
        hvd.DistributedGradientTape(tape).gradient(loss, sources)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*Unless its `train_step` reduces")
def test_a_custom_train_step_in_fit_runs_compiled(caplog):
    class WithTape(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
            gradients = hvd.DistributedGradientTape(tape).gradient(loss, self.trainable_weights)
            self.optimizer.apply(gradients, self.trainable_weights)
            return {"loss": loss}

    expected = small_model("l2")
    model = WithTape([keras.Input((6,)), small_model("l2"), OnlyUnderXla()])
    fit_whole(expected, keras.optimizers.SGD(0.1, 0.9))
    fit_shard(model, fo.FusedSGD(0.1, 0.9), "xla")
    assert_close(model.weights, expected.weights)
    assert_alike_on_all_ranks(model.weights)
    assert NOTICE not in caplog.text


@pytest.mark.sweep(1)
def test_bad_arguments():
    with pytest.raises(ValueError, match="must be a plain"):
        hvd.DistributedGradientTape(hvd.DistributedGradientTape(tf.GradientTape()))
    with pytest.raises(ValueError, match="`device_dense` must"):
        hvd.DistributedGradientTape(tf.GradientTape(), device_dense="nowhere")
    with pytest.raises(ValueError, match="`op` must be"):
        hvd.DistributedGradientTape(tf.GradientTape(), op="mean")
    with pytest.raises(ValueError, match="`local_layers` must be"):
        hvd.PartialDistributedGradientTape(tf.GradientTape(), local_layers=["head"])
