"""Horovod's collectives in a script's own code, eagerly and inside `tf.function`."""

import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from tests.helpers import assert_close, in_mode
from tests.horovod.on_rank import RANK, SIZE

pytestmark = pytest.mark.ranks(2, 3)
# One row for each rank.
ALL = np.arange(1.0, 1 + SIZE * SIZE, dtype="float32").reshape(SIZE, SIZE)
OWN = tf.constant(ALL[RANK])
ROWS = [ALL[: rank + 1] for rank in range(SIZE)]
CASES = {
    "average": (lambda x: hvd.allreduce(x), [ALL.mean(0)]),
    "sum": (lambda x: hvd.allreduce(x, op=hvd.Sum, name="a name: any/at all"), [ALL.sum(0)]),
    "min": (lambda x: hvd.allreduce(x, op=hvd.Min), [ALL.min(0)]),
    "max": (lambda x: hvd.allreduce(x, op=hvd.Max), [ALL.max(0)]),
    "product": (lambda x: hvd.allreduce(x, op=hvd.Product), [ALL.prod(0)]),
    "scaled": (lambda x: hvd.allreduce(x, prescale_factor=4.0), [4 * ALL.mean(0)]),
    "in Keras's order": (lambda x: hvd.allreduce(x, "name", None, 2.0), [2 * ALL.mean(0)]),
    "by Keras's name": (lambda x: hvd.allreduce(value=x, average=False), [ALL.sum(0)]),
    "in TensorFlow's order": (lambda x: hvd.allreduce(x, False, "/cpu:0"), [ALL.sum(0)]),
    "bfloat16": (lambda x: hvd.allreduce(tf.cast(x, tf.bfloat16), op=hvd.Sum), [ALL.sum(0)]),
    "grouped": (lambda x: hvd.grouped_allreduce([x, x[0]]), [ALL.mean(0), ALL[:, 0].mean()]),
    "allgather": (lambda x: hvd.allgather(ROWS[RANK]), [np.concatenate(ROWS)]),
    "grouped allgather": (lambda x: hvd.grouped_allgather([x, x[:1]]), [ALL.ravel(), ALL[:, 0]]),
    "broadcast": (lambda x: hvd.broadcast(x, 1), [ALL[1]]),
    "reducescatter": (lambda x: hvd.reducescatter(x), [ALL.mean(0)[RANK, None]]),
    "grouped reducescatter": (
        lambda x: hvd.grouped_reducescatter([x, -x], op=hvd.Sum),
        [ALL.sum(0)[RANK, None], -ALL.sum(0)[RANK, None]],
    ),
    "alltoall": (lambda x: hvd.alltoall(x), [ALL[:, RANK]]),
    "splits": (lambda x: hvd.alltoall(x, tf.ones(SIZE, tf.int32)), [ALL[:, RANK], [1] * SIZE]),
    "an object": (lambda x: x * hvd.broadcast_object({"a": RANK + 1}, 1)["a"], [2 * ALL[RANK]]),
    "all objects": (lambda x: tf.constant(hvd.allgather_object(RANK)), [np.arange(SIZE)]),
    "sparse": (
        lambda x: tf.convert_to_tensor(
            hvd.allreduce(tf.IndexedSlices(x[None], tf.constant([RANK]), tf.shape(ALL)))
        ),
        [ALL / SIZE],
    ),
}


@pytest.mark.sweep(20)
@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("case", CASES)
def test_a_collective(case, mode):
    collective, expected = CASES[case]
    results = tf.nest.flatten(in_mode(mode, lambda x: collective(x))(OWN))
    assert_close(results, expected)
    assert (results[0].dtype == tf.bfloat16) == (case == "bfloat16")


@pytest.mark.sweep(1)
def test_ranks_may_trace_differently():
    """Horovod's own ops would be named apart, folded, merged or pruned on rank 0."""

    @tf.function
    def step(x):
        with tf.name_scope(f"rank{RANK}"):
            first = hvd.allreduce(x if RANK else tf.zeros(SIZE), op=hvd.Sum)
            second = hvd.allreduce(2 * x if RANK else tf.zeros(SIZE), op=hvd.Sum)
            unused_on_rank_0 = hvd.allreduce(x, op=hvd.Max)
        return first, second, unused_on_rank_0 if RANK else ALL.max(0)

    assert_close(step(OWN), [ALL[1:].sum(0), 2 * ALL[1:].sum(0), ALL.max(0)])


@pytest.mark.sweep(1)
def test_nested_functions_and_loops_do_not_mix_their_collectives_up():
    inner = tf.function(lambda x: hvd.allreduce(x, op=hvd.Sum))

    @tf.function
    def step(x):
        results = [hvd.allreduce(x, op=hvd.Sum), inner(2 * x), inner(3 * x)]
        total = tf.zeros(SIZE)
        for factor in tf.range(3.0):
            total += hvd.allreduce(factor * x, op=hvd.Sum)
        return *results, total, hvd.allreduce(5 * x, op=hvd.Sum)

    for _ in range(10):
        assert_close(step(OWN), [factor * ALL.sum(0) for factor in (1, 2, 3, 3, 5)])


@pytest.mark.sweep(2)
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_gradients_flow_through_collectives(mode):
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = (RANK + 1) * tf.reduce_sum(hvd.allreduce(x * x, op=hvd.Sum))
        return tape.gradient(loss, x)

    assert_close([in_mode(mode, gradient)(OWN)], [SIZE * (SIZE + 1) * ALL[RANK]])


@pytest.mark.sweep(1)
@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("reducer", ["tape", "optimizer"])
def test_ranks_that_have_run_out_of_data_join(reducer, mode):
    weight, optimizer = tf.Variable([0.0]), fo.FusedSGD(1.0)
    if reducer == "optimizer":
        optimizer = hvd.DistributedOptimizer(optimizer, op=hvd.Sum)

    def step():
        with tf.GradientTape() as tape:
            loss = -weight[0]
        if reducer == "tape":
            tape = hvd.DistributedGradientTape(tape, op=hvd.Sum)
        optimizer.apply(tape.gradient(loss, [weight]), [weight])

    step = in_mode(mode, step)
    join = in_mode(mode, lambda: hvd.join())
    for epoch in (1, 2, 3):
        for _ in range(2 + RANK):
            step()
        last = int(join())
        assert last == SIZE - 1
        hvd.broadcast_variables([weight, *optimizer.variables], last)
        assert_close([weight], [[epoch * sum(range(2, 2 + SIZE))]])


@pytest.mark.sweep(20)
def test_a_collective_in_a_graph_of_its_own():
    tf.function(lambda: hvd.allreduce(tf.ones([])))()
    for _ in range(2):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            assert session.run(hvd.allreduce(tf.constant(1.0), op=hvd.Sum)) == SIZE


def test_a_reducescatter_is_scaled_before_horovod_gets_it():
    def scattered():
        return hvd.reducescatter(tf.ones([SIZE * 300_000]), op=hvd.Sum, prescale_factor=0.5)

    function = tf.function(scattered).get_concrete_function()
    (op,) = (each for each in function.graph.get_operations() if "Horovod" in each.type)
    assert op.get_attr("prescale_factor") == 1
    assert_close([function()], [tf.fill([300_000], SIZE / 2)])


def join_after_uneven_steps(cls):
    weight, optimizer = tf.Variable(tf.ones((4, 4))), hvd.DistributedOptimizer(cls())
    try:
        for _ in range(1 + RANK):
            optimizer.apply([tf.eye(4)], [weight])
    finally:
        hvd.join()
    return int(optimizer.iterations)


@pytest.mark.long
def test_after_a_join_keras_muon_goes_on_and_ours_is_refused_by_name():
    assert join_after_uneven_steps(fo.FusedMuon) == 1 + RANK
    if RANK == 0:
        join_after_uneven_steps(fo.Muon)
    else:
        with pytest.raises(tf.errors.InvalidArgumentError, match="needs every rank"):
            join_after_uneven_steps(fo.Muon)
