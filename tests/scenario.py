"""Trains a few variables from seeded gradients, beside the oracle.

The gradients come off a real tape, so that layer regularizers and sparse lookups take the form
that they have in a model.
"""

import contextlib
import math
from dataclasses import dataclass, field

import keras
import numpy as np
import tensorflow as tf

import tf_fusedopt as fo
from examples.ademamix import AdEMAMix
from examples.cautious_adam import CautiousAdamW
from tests import oracle
from tests.helpers import assert_close, assert_same_bits, copies, in_mode, on_replicas
from tests.own_rules import RowScaled
from tf_fusedopt import _arguments
from tf_fusedopt._backends.low_precision import format_of
from tf_fusedopt._backends.views import View
from tf_fusedopt._compat import (
    tf_internals,
)
from tf_fusedopt._core.optimizer import checks_of

# Epsilon is large, so that a gradient near zero does not magnify rounding.
RULES = {
    "sgd": (fo.FusedSGD, "sgd", {}),
    "momentum": (fo.FusedSGD, "sgd", {"momentum": 0.9}),
    "nesterov": (fo.FusedSGD, "sgd", {"momentum": 0.8, "nesterov": True}),
    "adam": (fo.FusedAdam, "adam", {"epsilon": 1e-2}),
    "amsgrad": (fo.FusedAdam, "adam", {"epsilon": 1e-2, "beta_2": 0.5, "amsgrad": True}),
    "lamb": (fo.FusedLAMB, "lamb", {"epsilon": 1e-2}),
    "keras_lamb": (fo.FusedLAMB, "lamb", {"epsilon": 1e-2, "decay_in_trust_ratio": False}),
    "lars": (fo.FusedLARS, "lars", {"momentum": 0.9, "trust_coefficient": 0.5, "epsilon": 0.0}),
    "lars_nesterov": (
        fo.FusedLARS,
        "lars",
        {"momentum": 0.5, "trust_coefficient": 0.5, "epsilon": 0.1, "nesterov": True},
    ),
    # Betas with which no sum of the gradients cancels: rounding would decide its sign.
    "lion": (fo.FusedLion, "lion", {"beta_1": 0.8317, "beta_2": 0.6133}),
    "rmsprop": (fo.FusedRMSprop, "rmsprop", {"epsilon": 1e-2}),
    "full_rmsprop": (
        fo.FusedRMSprop,
        "rmsprop",
        {"rho": 0.8, "momentum": 0.5, "epsilon": 1e-2, "centered": True},
    ),
    "adadelta": (fo.FusedAdadelta, "adadelta", {"rho": 0.8, "epsilon": 1e-2}),
    "adagrad": (fo.FusedAdagrad, "adagrad", {"initial_accumulator_value": 0.3, "epsilon": 1e-2}),
    "adamax": (fo.FusedAdamax, "adamax", {"beta_2": 0.6, "epsilon": 1e-2}),
    "ftrl": (
        fo.FusedFtrl,
        "ftrl",
        {
            "l1_regularization_strength": 0.1,
            "l2_regularization_strength": 0.3,
            "l2_shrinkage_regularization_strength": 0.2,
            "beta": 0.1,
        },
    ),
    "nadam": (fo.FusedNadam, "nadam", {"epsilon": 1e-2}),
    "schedulefree": (
        fo.FusedScheduleFreeAdamW,
        "schedule_free_adamw",
        {"epsilon": 1e-2, "warmup_steps": 2},
    ),
    "adafactor": (fo.FusedAdafactor, "adafactor", {"epsilon_1": 1e-2, "clip_threshold": 0.9}),
    "own": (AdEMAMix, "ademamix", {"epsilon": 1e-2, "beta_3": 0.95, "alpha": 2.0}),
    "muon": (
        fo.FusedMuon,
        "muon",
        {
            "epsilon": 1e-2,
            "momentum": 0.8,
            "nesterov": True,
            "weight_decay": 0.05,
            "adam_weight_decay": 0.1,
            "adam_lr_ratio": 0.5,
            "ns_steps": 2,
        },
    ),
    "layer_muon": (
        fo.Muon,
        "layer_muon",
        {
            "epsilon": 1e-2,
            "momentum": 0.8,
            "nesterov": True,
            "weight_decay": 0.05,
            "ns_steps": 2,
            "ns_dtype": "float32",
        },
    ),
    # As for Lion, no sum of the gradients cancels.
    "own_tensor": (CautiousAdamW, "cautious", {"epsilon": 1e-2, "beta_1": 0.8317}),
    "own_matrix": (RowScaled, "row_scaled", {"epsilon": 1e-2, "beta_1": 0.7, "rho": 0.6}),
}
LAYER_PENALTY = (2**-5, 2**-3)  # Exact in every dtype.
LOOKUPS = 9
FORMATS = {"state_dtype", "master_weights", "accumulator_dtype"}


@dataclass
class Spec:
    shape: tuple
    dtype: str = "float32"
    sparse: bool = False
    regularized: bool = False
    decays: bool = True
    adapts: bool = True
    missing: tuple = ()  # The micro-steps in which its gradient is None.
    scales: tuple | None = None  # Of the rate and of the decay, in a group of its own.
    constraint: object = None  # A function of a tensor, or of an array.
    used_as: str | None = None  # The dtype of its gradient, as under a mixed policy.


def add_groups(optimizer, variables, specs):
    for variable, spec in zip(variables, specs, strict=True):
        if spec.scales:
            optimizer.add_group([variable], None, *spec.scales)


def path_for(cls, implementation):
    """XLA is to a rule of the user's own what the kernels are to ours."""
    is_users = cls in (AdEMAMix, CautiousAdamW, RowScaled)
    return "auto" if is_users and implementation == "native" else implementation


def scales_of(spec):
    return dict(zip(("rate_scale", "decay_scale"), spec.scales or (1, 1), strict=True))


@dataclass
class Scenario:
    rule: str
    specs: list
    options: dict = field(default_factory=dict)
    implementation: str = "native"
    mode: str = "eager"
    strategy: object = None
    dynamic_scale: bool = False
    overflows: tuple = ()  # The micro-steps with a `fault` on the last replica.
    fault: float = math.inf
    replaced_at: int | None = None  # The micro-step before which `set_weights` brings others.
    changes: str = "fixed"  # How each real hyperparameter shrinks halfway: see `_change`.
    counts: tuple = (None,)  # Of the micro-steps, in turn.
    steps: int = 4
    seed: int = 0
    monitored: bool = False

    def check(self):
        self.random = np.random.default_rng(self.seed)
        self.replicas = self.strategy.num_replicas_in_sync if self.strategy else 1
        with self.strategy.scope() if self.strategy else contextlib.nullcontext():
            self.variables = [self._variable(spec) for spec in self.specs]
            self.optimizer = self._optimizer()
            self.outer = self.optimizer
            if self.dynamic_scale:
                self.outer = fo.LossScaleOptimizer(self.optimizer, 16.0, dynamic_growth_steps=2)
        self.oracle = self._oracle()
        step = self._step_function()
        if self.monitored:
            self.monitor = fo.GradientMonitor(per_variable=True)
            self.monitor.attach(self.outer)
        if "state_dtype" in self.options and self.rule in ("adagrad", "ftrl"):
            # Their slots start from a number, which is rounded too.
            with self.strategy.scope() if self.strategy else contextlib.nullcontext():
                self.outer.build(self.variables)
            self._follow_rounding([weight.value for weight in self.oracle.weights])
        for micro_step in range(self.steps):
            if self.oracle.micro_steps == self._halfway and self.changes != "fixed":
                self._change()
            if micro_step == self.replaced_at:
                self._replace_weights()
            fed = [self._feed(micro_step, replica) for replica in range(self.replicas)]
            missing = tuple(micro_step in spec.missing for spec in self.specs)
            count = self.counts[micro_step % len(self.counts)]
            with self.monitor.step() if self.monitored else contextlib.nullcontext():
                step(fed, missing, count and tf.constant(count))
            own = zip(zip(*fed, strict=True), missing, strict=True)
            before = [weight.value.copy() for weight in self.oracle.weights]
            gradients = [None if absent else _total(each) for each, absent in own]
            self._note_stored_slots()
            self.oracle.apply(gradients, count=count or 1)
            if self.monitored and self.oracle.micro_steps % self.oracle.window == 0:
                self._compare_record(micro_step)
            if FORMATS & set(self.options):
                self._follow_rounding(before)
        self._compare()
        return self

    def _compare_record(self, micro_step):
        records = list(self.monitor.history.values())
        assert records[0]["update"][-1] == (micro_step + 1) / self.oracle.window
        norms, expected = (np.array([r["grad_norm"][-1] for r in records]), self.oracle.grad_norms)
        is_finite = np.isfinite(expected)
        assert np.isfinite(norms).tolist() == is_finite.tolist()
        assert_close([norms[is_finite]], [np.array(expected)[is_finite]])

    def _replace_weights(self):
        layer = keras.Layer()
        layer.variables_of_the_scenario = self.variables
        values = [np.array((self._exact(spec.shape) + 1 / 64) / 4) for spec in self.specs]
        # An element keeps its master if that rounds to its new 16 bits. A constraint may have
        # left the master apart from the old ones.
        parameters = self.optimizer._engine.state.replicas[0].parameters
        for new, parameter in zip(values, parameters, strict=True):
            held = [v for v in (parameter.weight, parameter.master) if v is not None]
            rounded = [np.float64(tf.cast(v.read_value(), parameter.weight.dtype)) for v in held]
            for _ in rounded:
                new += np.any([new == old for old in rounded], axis=0) / 32
        layer.set_weights(values)
        self.oracle.replace(values)

    def _note_stored_slots(self):
        engine = self.optimizer._engine
        for parameter, weight, (choice, _) in zip(
            engine.state.replicas[0].parameters,
            self.oracle.weights,
            engine.built.choices,
            strict=True,
        ):
            names = sorted(parameter.slots, key=_place_in_oracle) if choice.is_native else ()
            slots = enumerate(map(parameter.slots.get, names))
            weight.stored_slots = {
                i: np.float64(slot.numpy()) for i, slot in slots if format_of(slot)
            }

    def _follow_rounding(self, before):
        follow_rounding(self.optimizer._engine.state.replicas[0].parameters, self.oracle, before)

    @property
    def _halfway(self):
        return 2 * (self.options.get("gradient_accumulation_steps") or 1)

    def _later_values(self):
        cls, _, own = RULES[self.rule]
        checks = checks_of(cls)
        given = {**own, **self.options}.items()
        return {n: v * 0.875 for n, v in given if isinstance(checks.get(n), _arguments.Real) and v}

    def _change(self):
        for name, value in self._later_values().items():
            setattr(self.oracle, name, value)
            if self.changes == "assigned":
                setattr(self.outer, name, value)
        grouped = [
            w for w, spec in zip(self.oracle.weights, self.specs, strict=True) if spec.scales
        ]
        for group, weight in zip(self.outer.groups, grouped, strict=True):
            weight.rate_scale, weight.decay_scale = weight.decay_scale, weight.rate_scale
            group.learning_rate_scale = weight.rate_scale
            group.weight_decay_scale = weight.decay_scale

    def _exact(self, shape):
        """Multiples of 1/32, whose sums stay exact in 16 bits."""
        return self.random.integers(-24, 25, shape) / 32

    def _variable(self, spec):
        variable = keras.Variable(self._exact(spec.shape) + 1 / 64, dtype=spec.dtype)
        variable.constraint = spec.constraint
        if spec.regularized:
            variable.regularizer = keras.regularizers.L1L2(*LAYER_PENALTY)
        return variable

    def _optimizer(self):
        cls, _, own = RULES[self.rule]
        options = {"learning_rate": 0.05, **own, **self.options}
        if "regularizer" in options:
            options["regularizer"] = keras.regularizers.L1L2(*options["regularizer"])
        for name, later in self._later_values().items() if self.changes == "scheduled" else ():
            options[name] = keras.optimizers.schedules.PiecewiseConstantDecay(
                [self._halfway - 1], [float(options[name]), later]
            )
        optimizer = cls(implementation=path_for(cls, self.implementation), **options)
        pairs = list(zip(self.variables, self.specs, strict=True))
        add_groups(optimizer, self.variables, self.specs)
        optimizer.exclude_from_weight_decay([v for v, spec in pairs if not spec.decays])
        if cls in (fo.FusedLAMB, fo.FusedLARS):
            optimizer.exclude_from_layer_adaptation([v for v, spec in pairs if not spec.adapts])
        return optimizer

    def _oracle(self):
        _, rule, own = RULES[self.rule]
        options = {"learning_rate": float(np.float32(0.05)), **own, **self.options}
        scaled = options.pop("loss_scale_factor", None) or self.dynamic_scale
        options = {n: value for n, value in options.items() if n not in (*FORMATS, "ns_dtype")}
        has_reason = scaled or self.replicas > 1 or options.get("global_clipnorm")
        options.setdefault("skip_nonfinite", bool(has_reason))
        weights = [
            oracle.Weight(
                copies(variable)[0],
                LAYER_PENALTY if spec.regularized else None,
                spec.decays,
                spec.adapts,
                spec.constraint,
                orthogonalized=len(spec.shape) == 2 if rule == "muon" else _is_wide(spec.shape),
                **scales_of(spec),
            )
            for variable, spec in zip(self.variables, self.specs, strict=True)
        ]
        return oracle.Oracle(rule, weights, **options)

    def _feed(self, micro_step, replica):
        fed = []
        for spec in self.specs:
            shape = (LOOKUPS, *spec.shape[1:]) if spec.sparse else spec.shape
            indices = self.random.integers(0, spec.shape[0], LOOKUPS) if spec.sparse else None
            fed.append((np.array(self._exact(shape)), indices))
        if math.isfinite(self.fault):  # A spike's sum with other values is not exact in 16 bits.
            fed[0][0].flat[-1] = 0
        if micro_step in self.overflows and replica == self.replicas - 1:
            fed[0][0].flat[-1] = self.fault
        return fed

    def _step_function(self):
        def replica_step(fed, missing, count):
            graph = tf.compat.v1.get_default_graph()
            assert tf_internals.is_traced_for_xla(graph) == (self.mode == "xla")
            with tf.GradientTape() as tape:
                terms = [
                    self._loss(variable, *own)
                    for variable, own, absent in zip(self.variables, fed, missing, strict=True)
                    if not absent
                ]
                loss = self.outer.scale_loss(tf.add_n(terms))
            self.outer.apply(tape.gradient(loss, self.variables), self.variables, count)

        def tensors(own):
            return [
                (
                    tf.constant(values, spec.used_as or spec.dtype),
                    None if indices is None else tf.constant(indices),
                )
                for spec, (values, indices) in zip(self.specs, own, strict=True)
            ]

        if self.strategy is None:
            traced = in_mode(self.mode, replica_step)
            return lambda fed, *rest: traced(tensors(fed[0]), *rest)
        inner = replica_step
        if self.mode == "xla":
            inner = fo.jit_compile(inner) if self.replicas > 1 else in_mode("xla", inner)
        traced = in_mode(
            "eager" if self.mode == "eager" else "graph",
            lambda *arguments: self.strategy.run(inner, arguments),
        )
        return lambda fed, *rest: traced(
            on_replicas(self.strategy, [tensors(own) for own in fed]), *rest
        )

    def _loss(self, variable, values, indices):
        used = variable.value if indices is None else tf.gather(variable.value, indices)
        loss = tf.cast(tf.reduce_sum(tf.cast(used, values.dtype) * values), tf.float32)
        if variable.regularizer:
            loss += tf.cast(variable.regularizer(variable), tf.float32) / self.replicas
        return loss

    def _compare(self):
        optimizer, expected = self.optimizer, self.oracle
        assert int(tf.convert_to_tensor(optimizer.iterations)) == expected.iterations
        assert int(optimizer.skipped_steps) == expected.skipped_steps
        if optimizer.grad_norm is not None and math.isfinite(expected.grad_norm):
            assert_close([optimizer.grad_norm], [expected.grad_norm])
        first, *others = optimizer._engine.state.replicas
        for parameter, weight in zip(first.parameters, expected.weights, strict=True):
            full = View(parameter).read_weight()
            slots = [
                parameter.slots[name] for name in sorted(parameter.slots, key=_place_in_oracle)
            ]
            assert_close([full, *slots], [weight.value, *weight.slots[: len(slots)]])
            if parameter.average is not None:
                assert_close([parameter.average], [weight.average])
        for other in others:
            for ours, theirs in zip(first.parameters, other.parameters, strict=True):
                assert theirs.weight.device == other.device != first.device
                assert_same_bits(
                    [theirs.weight, *theirs.slots.values()], [ours.weight, *ours.slots.values()]
                )


def follow_rounding(all_buffers, expected, before):
    """Narrow state must lie within one rounding of the oracle's, which then goes on from there."""

    def follow(actual, wanted, bound):
        actual = np.float64(tf.cast(actual, tf.float32))
        assert np.all(np.abs(actual - wanted) <= bound + 1e-5 * (np.abs(wanted) + 0.1))
        return np.array(actual)

    for parameter, weight, start in zip(all_buffers, expected.weights, before, strict=True):
        for i, name in enumerate(sorted(parameter.slots, key=_place_in_oracle)):
            slot, size = parameter.slots[name], np.abs(weight.slots[i])
            if unit := {"bfloat16": 2**-7, "int8": 2**-3}.get(format_of(slot).label):
                floor = size.max() * 2**-13 * format_of(slot).has_blocks
                weight.slots[i] = follow(slot, weight.slots[i], unit * (size + floor))
        bound = 0
        if parameter.rounds_weight:
            unit = 2**-10 if parameter.weight.dtype == tf.float16 else 2**-7
            bound += unit * (np.abs(weight.value) + np.abs(start))
            if expected.ema_overwrite_frequency:  # The portable path averages a rounded weight.
                bound += unit * (1 - expected.ema_momentum) * weight.last_step
        if np.any(bound):
            weight.value = follow(View(parameter).read_weight(), weight.value, bound)
            if parameter.average is not None:
                # The average takes in the weight from before its constraint.
                bound = bound + unit * weight.removed
                weight.average = follow(parameter.average, weight.average, bound)


def _is_wide(shape):
    return len(shape) > 1 and min(math.prod(shape[:-1]), shape[-1]) >= 4


def _place_in_oracle(slot):
    return {"row_velocity": 1, "column_velocity": 2}.get(slot, 0)


def _total(per_replica):
    values, indices = zip(*per_replica, strict=True)
    if indices[0] is None:
        return np.sum(values, axis=0)
    return oracle.Rows(np.concatenate(indices), np.concatenate(values))
