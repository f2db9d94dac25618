"""Decides which state an optimizer has, and in which formats. docs/saving.md lists it.

A "rule" is the optimizer's formula, and its "slots" are its state for each variable, such as
momentum. An "exchange" is the way in which replicas share gradients or weights. A tensor's
"role" is the kind of state that it holds, and is the first argument of its `StateSpec`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from tf_fusedopt._backends.formats import Format
from tf_fusedopt._backends.matrix import Matrix
from tf_fusedopt._backends.rule import Rule, Slot
from tf_fusedopt._backends.views import compute_dtype
from tf_fusedopt._state.shards import Sharding
from tf_fusedopt._state.specs import THE_WEIGHT, Merge, Placement, Saved, StateSpec
from tf_fusedopt._state.variables import backing, is_named_as_a_table, is_overwritten

ACCUMULATOR_DTYPES = ("float32", "bfloat16")
MASTER_WEIGHTS = ("float32", "remainder", "none")
# With `state_dtype="int8"`, a variable with fewer elements keeps float32 slots.
MIN_ELEMENTS_FOR_INT8 = 4096

ACCUMULATOR = "gradient_accumulator"
# Weighs accumulated micro-batches by their token counts. See `_step/token_counts.py`.
TOKEN_COUNTS = StateSpec(
    "window_counts",
    shape=(2,),
    dtype=tf.float64,
    placement=Placement.REPLICA,
    merge=Merge.MEAN,
    saved=Saved.IN_LISTS,
    is_optional=True,
)
# Records where a replica's ZeRO-1 shard begins and ends in each flattened variable.
SHARD_RANGES = StateSpec("spans", dtype=tf.int64, placement=Placement.REPLICA, merge=Merge.LAYOUT)
# Counts the updates since the replicas' weights were last equal, if the exchange lets them differ.
LOCAL_UPDATES = StateSpec(
    "updates_in_round", shape=(), dtype=tf.int64, saved=Saved.IN_LISTS, is_optional=True
)
# The sum of all squared gradient norms so far. A NaN in it tells which variable overflowed: see
# `_backends/nonfinite.py`.
SQUARE_SUMS = StateSpec(
    "square_sums", shape=(), dtype=tf.float64, placement=Placement.REPLICA, saved=Saved.NEVER
)
# The statistics exist before the optimizer is built.
STATISTICS = (
    StateSpec("skipped_steps", shape=(), dtype=tf.int64),
    StateSpec(
        "grad_norm", shape=(), dtype=tf.float32, initial=math.nan, saved=Saved.IN_TF_CHECKPOINTS
    ),
    StateSpec("bytes_sent", shape=(), dtype=tf.int64, saved=Saved.IN_TF_CHECKPOINTS),
)


@dataclass(frozen=True)
class Layout:
    """All that decides which state exists. None of it can change after the build."""

    rule: Rule
    variable_rules: Sequence[Rule]  # Each variable's own rule. Empty before the build.
    matrices: Sequence[Matrix | None]  # How each is seen, if its rule takes matrices.
    initial_values: Mapping[str, float]  # The arguments that give slots' initial values.
    use_ema: bool
    accumulation_steps: int
    lazy: bool
    state_dtype: str  # The default, which a parameter group may override.
    master_weights: str
    accumulator_dtype: str
    exchange: str
    has_replica_state: bool  # Whether the exchange lets state differ between replicas.
    has_replica_weights: bool  # Whether the exchange lets their weights differ too.
    sharding: Sharding | None  # How the slots and the master weights are sharded, if they are.

    @property
    def holds_weights(self) -> bool:
        """Whether some state, such as a moving average, is a copy of the weights."""
        return self.use_ema or self.has_replica_weights or bool(self.rule.weight_slots)

    def placed(self, spec: StateSpec) -> StateSpec:
        """Says where a slot or a master weight lies."""
        assert spec.index is not None
        is_never_cut = self.variable_rules[spec.index].needs_whole_variables
        if self.sharding:
            spec = replace(spec, placement=Placement.OWNED if is_never_cut else Placement.SHARDED)
        return replace(spec, is_never_cut=is_never_cut)


def specs_of(
    layout: Layout, variables: Sequence[Any], state_dtypes: Sequence[str], sends_gradients: bool
) -> Iterator[StateSpec]:
    """The state specs. State that Keras's built-in optimizer also has comes in Keras's order."""
    # A variable with `overwrite_with_gradient` is set to its gradient, so no rule trains it.
    trained = {i: variable for i, variable in enumerate(variables) if not is_overwritten(variable)}
    for index in trained if layout.use_ema else ():
        yield StateSpec(
            "average", index, saved=Saved.AS_IN_KERAS, in_flat_buffer=True, on_new_weight=THE_WEIGHT
        )
    if layout.accumulation_steps > 1:
        yield from _accumulators(layout, variables, sends_gradients)
    yield from _slots(layout, variables, state_dtypes)
    for index, variable in trained.items():
        if (format := _master_format(layout.master_weights, variable)) is not None:
            # A master weight may start as zeros: wherever it does not round to its variable, the
            # step takes the variable's value.
            master = StateSpec(
                "master",
                index,
                saved=Saved.IN_LISTS,
                in_flat_buffer=True,
                format=format,
                # A remainder holds only the master's low 16 bits, so it cannot be compared with
                # the variable. It is zeroed when the weight is replaced.
                on_new_weight=0 if format is Format.REMAINDER else None,
            )
            yield layout.placed(master)
    # "active" says whether each variable has had a gradient in this accumulation. It starts as
    # True, as Keras's built-in optimizer may save in mid-accumulation and has no such flags.
    yield flags("active", variables, initial=True, placement=Placement.PROCESS, merge=Merge.MAX)


def scalar_specs(rule: Rule, variables: Sequence[Any]) -> Iterator[StateSpec]:
    """The specs of the rule's scalar state, which all variables share."""
    for name, scalar in rule.scalars.items():
        spec = StateSpec(name, shape=(), initial=scalar.initial, on_new_weight=scalar.on_new_weight)
        if scalar.keras_has_it:
            dtype = compute_dtype(backing(variables[0])) if variables else tf.float32
            keras_name = rule.keras_names.get(name)
            yield replace(spec, dtype=dtype, saved=Saved.AS_IN_KERAS, keras_name=keras_name)
        else:
            yield replace(spec, dtype=tf.float64, saved=Saved.IN_LISTS, is_optional=True)


def flags(role: str, variables: Sequence[Any], **options: Any) -> StateSpec:
    """A bool for each variable."""
    shape = (len(variables),)
    return StateSpec(role, shape=shape, dtype=tf.bool, has_row_per_variable=True, **options)


def accumulator_spec(index: int, variable: Any) -> StateSpec:
    merge = Merge.MAX if is_overwritten(variable) else Merge.TOTAL
    return StateSpec(
        ACCUMULATOR, index, placement=Placement.REPLICA, merge=merge, saved=Saved.AS_IN_KERAS
    )


def _accumulators(
    layout: Layout, variables: Sequence[Any], sends_gradients: bool
) -> Iterator[StateSpec]:
    # Plain ops that write rows, or that empty an accumulator to send it, do not suit a flat buffer.
    in_flat_buffer = not (layout.lazy or sends_gradients)
    for index, variable in enumerate(variables):
        has_rule = not is_overwritten(variable)
        is_16_bits = layout.accumulator_dtype == "bfloat16" and has_rule and _is_float32(variable)
        format = Format.BFLOAT16 if is_16_bits else Format.FLOAT32
        yield replace(
            accumulator_spec(index, variable), in_flat_buffer=in_flat_buffer, format=format
        )
        if layout.lazy and len(variable.shape) > 0 and has_rule:
            # "marks" flags the rows that have had a gradient in this accumulation.
            yield StateSpec(
                "marks",
                index,
                shape=variable.shape[:1],
                dtype=tf.bool,
                placement=Placement.REPLICA,
                merge=Merge.MAX,
                saved=Saved.IN_LISTS,
            )


def _slots(
    layout: Layout, variables: Sequence[Any], state_dtypes: Sequence[str]
) -> Iterator[StateSpec]:
    all_names = dict.fromkeys(name for rule in layout.variable_rules for name in rule.slots)
    for names in layout.rule.keras_slot_order or [list(all_names)]:
        for index, (variable, rule) in enumerate(
            zip(variables, layout.variable_rules, strict=True)
        ):
            for name in names:
                if name in rule.slots and not is_overwritten(variable):
                    yield layout.placed(_slot(layout, name, index, variable, state_dtypes[index]))
                elif name not in rule.slots and rule.keras_pads_slots:
                    # Keras's optimizer lists a placeholder for a slot that the variable lacks.
                    role = f"no_{name}_{index}"
                    yield StateSpec(role, shape=(), dtype=tf.int32, saved=Saved.AS_IN_KERAS)


def _slot(layout: Layout, name: str, index: int, variable: Any, state_dtype: str) -> StateSpec:
    rule = layout.variable_rules[index]
    slot = rule.slots[name]
    matrix, initial = layout.matrices[index], slot.initial
    form = slot.form_for(matrix.shape if matrix else tuple(variable.shape))
    if isinstance(initial, str):
        initial = layout.initial_values[initial]
    format = _slot_format(state_dtype if form.may_have_low_precision else "float32", slot, variable)
    spec = StateSpec(
        name if rule.kernel else f"slot_{name}",  # A user's names must not clash with ours.
        index,
        shape=form.shape,
        initial=0 if callable(initial) else initial,  # A function runs once there is a weight.
        saved=Saved.AS_IN_KERAS,
        slot=name,
        holds_rate=slot.holds_rate,
        keras_name=rule.keras_names.get(name),
        on_new_weight=THE_WEIGHT if slot.holds_weight else None,
        in_flat_buffer=True,
        format=format,
    )
    if layout.lazy and format.has_blocks:
        # A lazy update writes single rows of a variable with a sparse gradient, which 8-bit blocks
        # do not allow. Guess from the variable's name until the first gradient decides.
        guess = Format.BFLOAT16 if is_named_as_a_table(variable) else format
        return replace(spec, format=guess, dense_format=format)
    return spec


def _slot_format(state_dtype: str, slot: Slot, variable: Any) -> Format:
    if state_dtype == "float32" or not _is_float32(variable):
        return Format.FLOAT32
    if state_dtype == "bfloat16":
        return Format.BFLOAT16
    if math.prod(variable.shape) < MIN_ELEMENTS_FOR_INT8:
        return Format.FLOAT32
    return Format.SIGNED_BYTES if slot.signed else Format.UNSIGNED_BYTES


def _master_format(master_weights: str, variable: Any) -> Format | None:
    """Returns the format of the variable's master weight, or None if it has none."""
    dtype = backing(variable).dtype
    if dtype.size != 2 or master_weights == "none":
        return None
    is_remainder = master_weights == "remainder" and dtype == tf.bfloat16
    return Format.REMAINDER if is_remainder else Format.FLOAT32


def _is_float32(variable: Any) -> bool:
    """Whether the variable's update is computed in float32."""
    return compute_dtype(backing(variable)) == tf.float32
