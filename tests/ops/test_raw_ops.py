"""The ops, called directly with nonsense, give an error and never crash."""

import functools
import itertools
import random

import numpy as np
import pytest
import tensorflow as tf

from tests.gpu_check import abi
from tests.helpers import assert_same_bits, in_mode, snapshot
from tf_fusedopt._backends import library

ZERO, DENSE, SPARSE, PENALIZED, LAZY = 1, 2, 3, 1 << 3, 1 << 6
HAS_MASTER, HAS_AVERAGE, HAS_MOMENTUM, SLOT_FORMAT_SHIFT = 1 << 7, 1 << 8, 1 << 19, 11


@functools.cache
def symbols():
    return abi.Library(library.load().path)


def settings(rule):
    return tf.constant(symbols().settings(rule))


def valid_call():
    nothing = tf.zeros([0])
    fixed = [tf.constant(0, tf.int64), tf.constant(0.5), tf.constant(1.0), settings("momentum")]
    sparse = [tf.ones([2, 3]), tf.constant([0, 3], tf.int64)]
    return {
        "inputs": [*fixed, *[nothing] * 5, tf.ones([5]), *sparse],
        "variables": [tf.Variable(tf.ones(shape)) for shape in ([5], [5], [4, 3], [4, 3])],
        "rule": "momentum",
        "layout": [DENSE, SPARSE],
    }


def run(call, mode="eager", op="fused_opt_update"):
    def invoke():
        handles = [getattr(variable, "handle", variable) for variable in call["variables"]]
        return getattr(library.load().ops, op)(**{**call, "variables": handles})

    return in_mode(mode, invoke)()


def test_the_call_that_the_other_tests_damage_is_valid(mode):
    call = valid_call()
    run(call, mode)
    assert call["variables"][0].numpy().tolist() == [0.5] * 5
    assert call["variables"][2].numpy()[:, 0].tolist() == [0.5, 1, 1, 0.5]


@pytest.mark.sweep(51)
@pytest.mark.parametrize(
    ("key", "position", "value", "message"),
    [
        ("rule", None, "tiger", "unknown rule"),
        ("rule", None, "adam", "needs 12 inputs and 6 variables"),
        ("rule", None, "", "needs a rule"),
        ("window", None, 0, "window"),
        ("clip", None, 9, "clip"),
        ("names", None, ["one"], "names"),
        ("offsets", None, [-1], "an entry for each variable"),
        ("offsets", None, [0, -1, -1, -1], "an offset that it cannot have"),
        ("offsets", None, [-1, -2, -1, -1], "an offset that it cannot have"),
        ("offsets", None, [-1, 1, -1, -1], "Variable 0: its slot must lie within a flat buffer"),
        ("offsets", None, [-1, 2**63 - 1, -1, -1], "must lie within a flat buffer"),
        ("offsets", None, [-1, 0, -1, 5], "needs 12 inputs and 3 variables"),
        ("layout", 0, -1, "unknown layout"),
        ("layout", 0, DENSE | 1 << 20, "unknown layout"),
        ("layout", 0, DENSE | HAS_MOMENTUM, "only FusedOptSelect takes"),
        ("layout", 0, DENSE | LAZY, "neither rows nor marks"),
        ("layout", 0, DENSE | PENALIZED, "penalties are missing"),
        ("inputs", 1, tf.zeros([0]), "learning_rate must be float32 of shape"),
        ("inputs", 3, tf.zeros([3]), "settings must be"),
        ("inputs", 5, tf.zeros([1, 2], tf.bool), "exclusions must be"),
        ("inputs", 8, tf.ones([2, 2]), "scales must be float64"),
        ("inputs", 8, tf.ones([1, 2], tf.float64), r"scales must be float64 of shape \[2, 2\]"),
        ("inputs", 9, tf.ones([4]), "Variable 0: its gradient"),
        ("inputs", 11, tf.constant([0, 3]), "Variable 1: its rows must be int64"),
        ("inputs", 11, tf.constant([3, 0], tf.int64), "not sorted"),
        ("inputs", 11, tf.constant([0, 2**62], tf.int64), r"not in \[0, 4\)"),
        ("variables", 3, lambda call: tf.Variable(tf.ones([2])), "Variable 1: its slot"),
        ("variables", 0, lambda call: tf.Variable(tf.ones([5], tf.float16)), "master copy"),
        ("variables", 0, lambda call: tf.Variable(tf.ones([5], tf.int32)), "must be float32"),
        ("variables", 1, lambda call: call["variables"][0], "twice"),
    ],
)
def test_a_damaged_call_is_refused(key, position, value, message, mode):
    call = valid_call()
    value = value(call) if callable(value) else value
    if position is None:
        call[key] = value
    else:
        call[key][position] = value
    before = snapshot(call["variables"])
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        run(call, mode)
    assert_same_bits(snapshot(call["variables"]), before)


def test_the_library_names_the_operands():
    names = symbols().symbols
    common = b"weight_decay clip_limit l1 l2 ema_momentum"
    assert names.fo_settings_of(b"sgd") == names.fo_settings_of(b"") == common
    assert names.fo_settings_of(b"dgc") == common + b" momentum nesterov"
    word = abi.ACCUMULATED | 1 << 7 | 1 << 8 | 1 << 9
    everything = b"weight master velocity average_gradient average accumulator marks"
    assert names.fo_variables_of(abi.UPDATE, b"centered_rmsprop", word) == everything
    assert names.fo_variables_of(abi.UPDATE, b"dgc", DENSE) == b"weight momentum residual"
    assert names.fo_variables_of(abi.SELECT, b"", ZERO) == b"weight"
    assert names.fo_variables_of(abi.SELECT, b"", ZERO | HAS_MOMENTUM) == b"weight momentum"
    assert names.fo_variables_of(abi.SCATTER, b"", ZERO | HAS_MASTER) == b"weight master"
    assert names.fo_variables_of(abi.MEASURE_SHARDS, b"lamb", DENSE) == b"weight"
    assert names.fo_settings_of(b"tiger") is names.fo_settings_of(None) is None
    for arguments in ((99, b"sgd", DENSE), (0, None, DENSE), (0, b"sgd", -1), (3, b"sgd", ZERO)):
        assert names.fo_variables_of(*arguments) is None


@pytest.mark.parametrize(
    ("shapes", "offsets", "message"),
    [
        ([[4, 3], [4, 3], [3], [4]], [], r"its slot must be float32 of shape \[4\]"),
        ([[4, 3], [4, 3], [4], [4]], [-1, -1, -1, 2], "must lie within a flat buffer"),
        ([[4], [4], [], []], [], "at least two axes"),
    ],
)
def test_factors_of_the_wrong_shape_are_refused(shapes, offsets, message):
    call = valid_call() | {"rule": "factored_adafactor", "layout": [ZERO], "offsets": offsets}
    call["inputs"] = [*call["inputs"][:3], settings(call["rule"]), *call["inputs"][4:9]]
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        run(call | {"variables": [tf.Variable(tf.ones(shape)) for shape in shapes]})


@pytest.mark.parametrize(
    ("rule", "word", "message"),
    [
        ("adafactor", SPARSE | LAZY, "the rule 'adafactor' cannot be"),
        ("factored_adafactor", SPARSE | LAZY, "the rule 'factored_adafactor' cannot be"),
        ("factored_adafactor", DENSE | abi.SIGNED_BYTES << SLOT_FORMAT_SHIFT, "cannot use"),
        ("factored_adafactor", DENSE | abi.HALVES << SLOT_FORMAT_SHIFT + 4, "cannot use"),
        ("dgc", DENSE | abi.HALVES << SLOT_FORMAT_SHIFT + 2, "cannot use"),
    ],
)
def test_a_layout_that_the_rule_cannot_have_is_refused(rule, word, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        run(valid_call() | {"rule": rule, "layout": [word]})


def ruleless_inputs():
    fixed = valid_call()["inputs"][:9]
    fixed[3] = settings("")
    return fixed


def test_accumulating_and_measuring_need_no_rule(mode):
    weight, accumulator = tf.Variable(tf.ones(2)), tf.Variable(tf.ones(2))
    inputs = [*ruleless_inputs(), tf.constant([3.0, 4.0])]
    call = {"inputs": inputs, "variables": [weight], "rule": "", "layout": [DENSE]}
    assert run(call, mode, "fused_opt_measure").numpy() == 25
    sums = run(call | {"spans": [0, 2]}, mode, "fused_opt_measure_pieces")
    assert sums.numpy().tolist() == [[25, 0]]
    run(call | {"variables": [weight, accumulator]}, mode, "fused_opt_accumulate")
    assert accumulator.numpy().tolist() == [4, 5]
    for op in ("fused_opt_probe_pieces", "fused_opt_apply_pieces"):
        with pytest.raises(tf.errors.InvalidArgumentError, match="needs a rule"):
            run(call | {"spans": [0, 2]}, mode, op)


def words(*numbers):
    return tf.bitcast(tf.constant([numbers], tf.uint32), tf.float32)


def compression_call(op):
    packed = [words(1 << 16, 3 << 16)] if op == "scatter" else []
    return {
        "inputs": ruleless_inputs() + packed,
        "variables": [tf.Variable(tf.ones(5))],
        "rule": "",
        "layout": [ZERO],
        "keep": [2],
        "spans": [0, 5],
    }


@pytest.mark.parametrize("op", ["select", "scatter"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"keep": [6]}, "between 0 and its size"),
        ({"keep": [-1]}, "between 0 and its size"),
        ({"spans": [0, 4]}, "shard range must be all of it"),
        ({"keep": []}, "as long as layout"),
        ({"rule": "dgc"}, "rule must be empty"),
        ({"layout": [0]}, "must have no gradient"),
    ],
)
def test_a_damaged_compression_is_refused(op, damage, message, mode):
    run(compression_call(op), mode, f"fused_opt_{op}")
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        run(compression_call(op) | damage, mode, f"fused_opt_{op}")


# The two largest are at 1 and 4, and the second has a bit more than bfloat16 holds.
FEEDBACK, FEEDBACK_LEFT = [1, -8, 2, 3, 4 + 2**-10, 0], [1, 0, 2, 3, 2**-10, 0]
SENT = [1 << 16 | 0xC100, 4 << 16 | 0x4080]


def select(variables, word, mode, offsets=()):
    changes = {"variables": variables, "layout": [word], "spans": [0, 6], "offsets": offsets}
    sent = run(compression_call("select") | changes, mode, "fused_opt_select")
    return sent.numpy().view(np.uint32).tolist()


def test_select_moves_the_largest_values_out_of_the_error_feedback(mode):
    feedback = tf.Variable(FEEDBACK)
    assert select([feedback], ZERO, mode) == SENT
    assert feedback.numpy().tolist() == FEEDBACK_LEFT


@pytest.mark.parametrize(
    ("slot_format", "dtype"),
    [
        (abi.FLOATS, tf.float32),
        (abi.HALVES, tf.bfloat16),
        (abi.SIGNED_BYTES, tf.uint8),
        (abi.UNSIGNED_BYTES, tf.uint8),
    ],
)
def test_select_zeroes_the_momentum_where_it_sends(slot_format, dtype, mode):
    size = abi.stored_size(6, slot_format)
    feedback, momentum = tf.Variable(FEEDBACK), tf.Variable(tf.ones(size, dtype))
    word = ZERO | HAS_MOMENTUM | slot_format << SLOT_FORMAT_SHIFT
    assert select([feedback, momentum], word, mode) == SENT
    assert feedback.numpy().tolist() == FEEDBACK_LEFT
    assert np.float32(momentum).tolist() == [1, 0, 1, 1, 0] + [1] * (size - 5)


@pytest.mark.parametrize("offsets", [[3, -1], [-1, 1], [3, 1]], ids=str)
def test_select_takes_either_variable_from_a_flat_buffer(offsets, mode):
    def stored(values, offset):
        if offset < 0:
            return np.float32(values).reshape(2, 3)
        return np.float32([99] * offset + values + [99])

    feedback = tf.Variable(stored(FEEDBACK, offsets[0]))
    momentum = tf.Variable(stored([1] * 6, offsets[1]))
    assert select([feedback, momentum], ZERO | HAS_MOMENTUM, mode, offsets) == SENT
    np.testing.assert_array_equal(feedback, stored(FEEDBACK_LEFT, offsets[0]))
    np.testing.assert_array_equal(momentum, stored([1, 0, 1, 1, 0, 1], offsets[1]))


@pytest.mark.sweep(19)
@pytest.mark.parametrize(
    ("bits", "variables", "offsets", "message"),
    [
        (0, [(6, tf.bfloat16)], [], "error feedback must be float32"),
        (0, [(6, tf.float32)], [1], "it must lie within a flat buffer"),
        (0, [(6, tf.float32)] * 2, [], "and 1 variables, but got"),
        (HAS_MOMENTUM, [(6, tf.float32)], [], "and 2 variables, but got"),
        (HAS_MOMENTUM, [(6, tf.float32), (5, tf.float32)], [], r"float32 of shape \[6\]"),
        (HAS_MOMENTUM, [(6, tf.float32), (6, tf.bfloat16)], [], "its slot must be float32"),
        (HAS_MOMENTUM, [(6, tf.float32)] * 2, [-1, 1], "its slot must lie within a flat buffer"),
        (
            HAS_MOMENTUM | abi.SIGNED_BYTES << SLOT_FORMAT_SHIFT,
            [(6, tf.float32), (6, tf.uint8)],
            [],
            r"uint8 of shape \[17\]",
        ),
        (HAS_MASTER, [(6, tf.bfloat16), (6, tf.float32)], [], "only error feedback"),
        (HAS_AVERAGE, [(6, tf.float32)] * 2, [], "only error feedback"),
    ],
)
def test_select_refuses_other_variables(bits, variables, offsets, message, mode):
    variables = [tf.Variable(tf.ones(size, dtype)) for size, dtype in variables]
    before = snapshot(variables)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        select(variables, ZERO | bits, mode, offsets)
    assert_same_bits(snapshot(variables), before)


def test_scatter_takes_no_momentum():
    call = compression_call("scatter") | {"layout": [ZERO | HAS_MOMENTUM]}
    with pytest.raises(tf.errors.InvalidArgumentError, match="only FusedOptSelect takes"):
        run(call, op="fused_opt_scatter")


@pytest.mark.parametrize("op", ["quantize", "dequantize"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"keep": [3, 1, 5]}, "2, 4 or 8 bits"),
        ({"rule": "sgd"}, "rule must be empty"),
        ({"layout": [ZERO | HAS_MOMENTUM]}, "only FusedOptSelect takes"),
        ({"keep": [2]}, "three times"),
        ({"keep": [2, 0, 5]}, "must make 1 to"),
        ({"keep": [2, 2**40, 2**40]}, "must make 1 to"),
        ({"keep": [2, 2, 3]}, "must make all of it"),
        ({"spans": [0, 2]}, "does not lie within"),
        ({"offsets": [1]}, "must lie within a flat buffer"),
        ({"layout": [0]}, "only error feedback"),
        ({"variables": [tf.Variable(tf.ones(5, tf.float16))]}, "it is float16"),
    ],
)
def test_damaged_codes_are_refused(op, damage, message):
    call = compression_call("select") | {"keep": [2, 1, 5], "spans": [0, 1]}
    call["inputs"] += [tf.zeros([3, 4])] * (op == "dequantize")
    run(call, op=f"fused_opt_{op}")
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        run(call | damage, op=f"fused_opt_{op}")


def test_entries_of_the_wrong_shape_are_refused_and_those_out_of_range_ignored():
    call = compression_call("scatter")
    call["inputs"][-1] = words(5 << 16 | 0x3F80, 2**32 - 1)
    run(call, op="fused_opt_scatter")
    assert call["variables"][0].numpy().tolist() == [1] * 5
    call["inputs"][-1] = tf.zeros([2])
    with pytest.raises(tf.errors.InvalidArgumentError, match="packed must be"):
        run(call, op="fused_opt_scatter")


def test_pieces_and_parts_out_of_range_are_refused():
    call = valid_call()
    call |= {"rule": "lamb", "layout": [DENSE], "variables": call["variables"][:1]}
    call["inputs"] = [*call["inputs"][:3], settings("lamb"), *call["inputs"][4:9], tf.ones(2)]
    assert run(call | {"spans": [3, 5]}, op="fused_opt_measure_pieces").numpy().tolist() == [[2, 0]]
    for spans in ([4, 6], [-1, 1], [2, 0], [0, 3], [0]):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"spans|range|its gradient"):
            run(call | {"spans": spans}, op="fused_opt_measure_pieces")
    assign = {"vector": tf.range(7.0), "variables": call["variables"]}
    for damage in ({"offsets": [3]}, {"offsets": [-1]}, {"offsets": []}):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"no such part|an offset"):
            run(assign | damage, op="fused_opt_assign")
    run(assign | {"offsets": [2]}, op="fused_opt_assign")
    assert call["variables"][0].numpy().tolist() == [2, 3, 4, 5, 6]


def test_handles_that_are_not_variables():
    unset = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[5], shared_name="never_assigned")
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
    for handle in (unset, table.resource_handle, tf.reshape(unset, [1])[:0]):
        call = valid_call()
        call["variables"][0] = handle
        with pytest.raises(tf.errors.OpError):
            run(call)


@pytest.mark.long
def test_random_damage_never_crashes():
    chance = random.Random(0)
    shapes = [[], [0], [1], [2], [5], [2, 2], [2, 3], [4, 3], [0, 3], [4, 0]]
    dtypes = [tf.float32, tf.float32, tf.float16, tf.float64, tf.int64, tf.bool, tf.string]
    tensors = [tf.zeros(shape, dtype) for shape, dtype in itertools.product(shapes, dtypes)]
    tensors += [tf.constant(value, tf.int64) for value in (-1, 2**63 - 1, -(2**63), [-5, 9])]
    outcomes = set()
    for _ in range(1500):
        call = valid_call()
        for _ in range(chance.randint(1, 2)):
            key = chance.choice(["inputs", "variables", "layout", "window", "clip"])
            if key in ("window", "clip"):
                call[key] = chance.choice([-1, 0, 1, 2, 3, 2**62])
                continue
            tensor = chance.choice(tensors)
            damage = {"inputs": tensor, "variables": tf.Variable(tensor)}
            call[key][chance.randrange(len(call[key]))] = damage.get(key, chance.randrange(1100))
        try:
            run(call, op=f"fused_opt_{chance.choice(['update', 'measure', 'accumulate'])}")
            outcomes.add("ran")
        except tf.errors.InvalidArgumentError:
            outcomes.add("refused")
    assert outcomes == {"ran", "refused"}


def advancing_call():
    call = valid_call() | {"rule": "direction", "spans": [0, 5, 0, 12]}
    call["inputs"][3] = tf.constant([0, 0, 0, 0, 0, 0.5, 1], tf.float64)  # Momentum and Nesterov.
    return call


def test_the_directions_are_the_result_and_no_weight_changes(mode):
    call = advancing_call()
    directions = run(call, mode, "fused_opt_advance").numpy().tolist()
    assert directions == [1.75] * 8 + [0.25] * 6 + [1.75] * 3
    first, momentum, second, _ = snapshot(call["variables"])
    assert (first.min(), second.min(), momentum.tolist()) == (1, 1, [1.5] * 5)


@pytest.mark.parametrize(
    ("change", "op", "message"),
    [
        ({"spans": [0, 5, 0, 11]}, "advance", "must be all of it"),
        ({"spans": [1, 5, 0, 12]}, "advance", "must be all of it"),
        ({"spans": [0, -5, 0, 12]}, "advance", "must be all of it"),
        ({"spans": []}, "advance", "twice as long"),
        ({"layout": [DENSE | 1 << 4, SPARSE]}, "advance", "no decay or average"),
        ({"layout": [0, SPARSE]}, "advance", "must have a gradient"),
        ({"rule": "momentum"}, "advance", "cannot run the rule 'momentum'"),
        ({"spans": []}, "update", "cannot run the rule 'direction'"),
    ],
)
def test_a_result_that_would_not_fit_its_directions_is_refused(change, op, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        run(advancing_call() | change, op=f"fused_opt_{op}")
