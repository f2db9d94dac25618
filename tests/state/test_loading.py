"""The rules of loading, on plain dicts: no optimizer, no file and no trace."""

import numpy as np
import pytest
import tensorflow as tf

from tf_fusedopt._saving import file_format
from tf_fusedopt._saving.loading import (
    MismatchError,
    VariableMatch,
    World,
    match_variables,
    plan_load,
)
from tf_fusedopt._saving.state_dict import GONE, SavedTensor, StateDict
from tf_fusedopt._state.specs import Merge, Placement, Saved, StateSpec, StateTensor


def variable(*values, name="kernel"):
    return tf.Variable(values, dtype=tf.float32, name=name)


def target(role, index=None, size=2, replicas=1, shard_ranges=None, **options):
    options["dtype"] = tf.float32
    sizes = [end - begin for begin, end in shard_ranges] if shard_ranges else [size] * replicas
    copies = [tf.Variable(tf.fill([each], -1.0)) for each in sizes]
    return StateTensor(StateSpec(role, index, **options), copies[0], copies, shard_ranges)


def state_dict(replicas=1, owners=(), **tensors):
    saved = {key: SavedTensor.holding(np.asarray(value)) for key, value in tensors.items()}
    return StateDict(saved, replicas, owners=lambda: owners)


def loaded(targets, saved, variables=(), world=None):
    plan_load(targets, saved, match_variables(saved, variables), world).run()
    return [copy.numpy().tolist() for tensor in targets for copy in tensor.copies]


def test_state_follows_its_variable_and_not_its_position():
    a, b = variable(0, 0), variable(0, 0)
    saved = state_dict(owners=[a, GONE, b], m_0=[1, 1], m_1=[2, 2], m_2=[3, 3])
    assert loaded([target("m", 0), target("m", 1)], saved, [b, a]) == [[3, 3], [1, 1]]


def test_variables_outside_the_model_are_matched_in_order():
    a, outside = variable(0, 0), variable(0, 0)
    match = match_variables(state_dict(owners=[None, a]), [a, outside])
    assert match.saved_indices == [1, 0]


def test_a_variable_that_was_not_trained_is_named():
    a, added = variable(0, 0), variable(0, 0, name="added")
    with pytest.raises(MismatchError, match=r"'added.*unfrozen"):
        match_variables(state_dict(owners=[a, GONE]), [a, added])


def test_nothing_changes_before_the_plan_runs_nor_if_a_later_tensor_does_not_fit():
    targets, match = [target("a"), target("b")], VariableMatch.in_order([])
    plan_load(targets, state_dict(a=[1, 1], b=[2, 2]), match)
    with pytest.raises(MismatchError, match=r"shape \(3,\) for the state tensor 'b'"):
        plan_load(targets, state_dict(a=[1, 1], b=[2, 2, 2]), match)
    assert targets[0].variable.numpy().tolist() == [-1, -1]


def test_the_plan_lists_what_is_missing_and_what_is_unexpected():
    new = target("new", initial=7)
    plan = plan_load([new], state_dict(old_replica_0=[1, 1]), VariableMatch.in_order([]))
    assert (plan.missing, plan.unexpected) == ([new], ["old"])
    plan.run()
    assert new.variable.numpy().tolist() == [7, 7]


def test_a_slot_that_keras_has_too_must_be_there():
    with pytest.raises(MismatchError, match="lacks the state tensor 'm' of variable 'kernel"):
        loaded([target("m", 0, saved=Saved.AS_IN_KERAS)], state_dict(), [variable(0, 0)])


@pytest.mark.parametrize(
    ("merge", "ranks", "sums", "expected"),
    [
        (Merge.FIRST, 2, True, [[1, 4], [3, 2]]),
        (Merge.TOTAL, 2, True, [[1, 4], [3, 2]]),
        (Merge.FIRST, 1, True, [[1, 4]]),
        (Merge.TOTAL, 1, True, [[4, 6]]),
        (Merge.TOTAL, 4, True, [[1, 1.5]] * 4),
        (Merge.TOTAL, 1, False, [[2, 3]]),
        (Merge.MEAN, 3, True, [[2, 3]] * 3),
        (Merge.MAX, 1, True, [[3, 4]]),
        (Merge.KEEP, 1, True, [[-1, -1]]),
    ],
)
def test_two_replicas_state_on_any_number(merge, ranks, sums, expected):
    saved = state_dict(2, e_replica_0=[1, 4], e_replica_1=[3, 2])
    tensor = target("e", replicas=ranks, placement=Placement.REPLICA, merge=merge)
    assert loaded([tensor], saved, world=World(0, ranks, sums)) == expected


SHARDS = {"m_0": [1, 2, 3], "m_0_replica_1": [4, 5]}
RANGES = {"spans_replica_0": [[0, 3]], "spans_replica_1": [[3, 5]]}


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize(
    ("ranges", "expected"),
    [
        (None, [[1, 2, 3, 4, 5]]),
        ([(0, 1), (1, 5)], [[1], [2, 3, 4, 5]]),
        ([(0, 5), (0, 0)], [[1, 2, 3, 4, 5], []]),
    ],
)
def test_shards_are_cut_anew(is_sharded, ranges, expected, mirrored):
    saved = state_dict(2, **SHARDS, **RANGES) if is_sharded else state_dict(m_0=[1, 2, 3, 4, 5])
    placement = Placement.SHARDED if ranges else Placement.REPLICATED
    tensor = target("m", 0, 5, shard_ranges=ranges, slot="m", placement=placement)
    with mirrored.scope():
        weight = variable(*[0] * 5)
    assert loaded([tensor], saved, [weight]) == expected


def test_one_process_shard_is_not_the_whole():
    saved = state_dict(m_0=[1, 2, 3], spans_replica_0=[[0, 3]])
    with pytest.raises(MismatchError, match="lacks the shards of other processes"):
        loaded([target("m", 0, 5, slot="m")], saved, [variable(*[0] * 5)])


def test_a_table_with_a_row_for_each_variable_follows_them():
    a, b, seen = variable(0), variable(0), []
    spec = StateSpec("table", has_row_per_variable=True, load=seen.append)
    table = StateTensor.around(tf.Variable(tf.zeros([3, 1])), spec)
    loaded([table], state_dict(owners=[a, b], table=[[1], [2], [9]]), [b, a])
    assert seen[0].tolist() == [[2], [1], [9]]


def test_numbered_tensors_take_keras_order():
    saved = state_dict(**{"0": 5, "1": [1, 1]})
    assert list(file_format.named_in_order(saved, ["iteration", "m_0"]).tensors) == [
        "iteration",
        "m_0",
    ]
    with pytest.raises(MismatchError, match="has 2 variables, and not 1"):
        file_format.named_in_order(saved, ["iteration"])


def test_the_groups_of_version_1_become_one_table():
    old = state_dict(scales=[[1, 1]], group_scales=[[0.5, 2]], group_members=[[True], [False]])
    (groups,) = file_format.upgraded(old.tensors).values()
    assert groups.read().tolist() == [[1], [0], [0.5], [2]]
