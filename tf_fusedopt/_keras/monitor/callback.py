"""`GradientMonitor`, and the plugin that runs it in `fit`.

The plugin records around the training function itself, as other callbacks may swap the weights.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from typing import Any

import keras

from tf_fusedopt import _arguments
from tf_fusedopt._backends.interface import Monitoring
from tf_fusedopt._compat import keras_2, keras_internals
from tf_fusedopt._core.any_optimizer import engines_in
from tf_fusedopt._core.readings import Reader, Record
from tf_fusedopt._distributed.communicator import MakeFunction, Step
from tf_fusedopt._keras import model_optimizers
from tf_fusedopt._keras.adapter import Method, Plugin
from tf_fusedopt._keras.fit import Fit
from tf_fusedopt._keras.monitor import report
from tf_fusedopt._keras.monitor.events import EventFile
from tf_fusedopt._state.variables import is_overwritten, path_of

_PER_VARIABLE = ("grad_norm", "weight_norm", "update_ratio")


class GradientMonitor(keras.callbacks.Callback):
    """Shows what the gradients do while a fused optimizer trains, without changing any result.

    It adds these to each epoch's logs: `grad_norm`, the mean global norm after unscaling and before
    clipping, `learning_rate` and `skipped_steps`. Where they apply, it adds `loss_scale`, and
    `clipped`, the share of the updates that a norm clip has scaled down.

    A custom loop calls `attach` once, runs each step inside `step`, and gets the logs from `read`.

    Example:
        monitor = fo.GradientMonitor(per_variable=True)
        model.compile(optimizer=fo.FusedAdamW(global_clipnorm=1.0), loss="mse")
        model.fit(x, y, callbacks=[monitor])
        monitor.report()

    Args:
        every: With `per_variable`, the number of updates from one record to the next.
        per_variable: Whether to record each variable's gradient norm, weight norm and
            update-to-weight ratio. A recorded step needs memory for a copy of the weights.
        log_dir: A folder in which to write the logs and the records for TensorBoard.

    Attributes:
        history: For each variable's path, the lists "update", "grad_norm", "weight_norm" and
            "update_ratio", with an item for each record.
    """

    def __init__(
        self,
        every: int = 1,
        per_variable: bool = False,
        log_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        self.every = _arguments.whole_number("every", every, 1)
        self.per_variable = _arguments.flag("per_variable", per_variable)
        self.log_dir = None if log_dir is None else os.path.expanduser(log_dir)
        self.history: dict[str, dict[str, list[float]]] = {}
        self._readers: list[Reader] = []
        self._names: dict[tuple[Reader, int], str] = {}  # By the variable's index in its optimizer.
        self._events: EventFile | None = None

    def set_model(self, model: keras.Model) -> None:
        keras_2.refuse(model)
        super().set_model(model)

    def on_train_begin(self, logs: Any = None) -> None:
        if not self._readers:
            raise ValueError("List the GradientMonitor itself in the `callbacks` of `model.fit`.")

    def attach(self, *optimizers: keras.optimizers.Optimizer) -> None:
        """Begins to watch the optimizers of a custom loop. Call it before the step is traced."""
        readers = [
            Reader(engine, _nearest_wrapper(outer, engine.optimizer))
            for outer in optimizers
            for engine in engines_in(outer)
        ]
        if not readers:
            given = ", ".join(type(optimizer).__name__ for optimizer in optimizers) or "none"
            raise ValueError(
                f"GradientMonitor needs a fused optimizer, whose step measures the gradients, but "
                f"got {given}. Each of Keras's has a drop-in replacement, such as `FusedAdam`."
            )
        if [new.engine for new in readers] != [old.engine for old in self._readers]:
            self._readers, self.history, self._names = readers, {}, {}
        for reader in self._readers:
            reader.start(Monitoring.PER_VARIABLE if self.per_variable else Monitoring.TOTALS)
        if self.log_dir is not None and self._events is None:
            process = readers[0].engine.communicator.process
            self._events = EventFile(
                os.path.join(self.log_dir, f"rank_{process}" if process else "")
            )

    @contextlib.contextmanager
    def step(self, steps: int = 1) -> Iterator[None]:
        """Records the variables if that is due. Enter it around a call that takes `steps` steps."""
        readers = self._attached() if self.per_variable else []
        for reader in readers:
            reader.before_steps(steps, self.every)
        yield
        for reader in readers:
            if record := reader.after_steps():
                self._keep(reader, record)

    def read(self) -> dict[str, float]:
        """Returns the logs of the updates since the last call. `fit` calls it after each epoch."""
        logs: dict[str, float] = {}
        suffixes = self._suffixes()
        for reader in self._attached():
            named = {name + suffixes[reader]: value for name, value in reader.read().items()}
            if self._events and named:
                self._events.write(named, reader.update_number())
            logs |= named
        self.flush()
        return logs

    def flush(self) -> None:
        """Writes what TensorBoard's files still lack. `read` and the end of `fit` do so too."""
        if self._events:
            self._events.flush()

    def report(self, print_fn: Callable[[str], object] | None = print) -> str:
        """Prints and returns a table that points to gradients that vanish, explode or are NaN."""
        sections = []
        for reader in self._attached():
            names = {index: name for (of, index), name in self._names.items() if of is reader}
            sections.append(report.of_optimizer(reader, names, self.history))
        text = "\n\n".join(sections)
        if print_fn is not None:
            print_fn(text)
        return text

    def _attached(self) -> list[Reader]:
        if not self._readers:
            raise ValueError(
                "This GradientMonitor has watched no optimizer yet. Pass it to `fit` as a "
                "callback, or call `attach(optimizer)` before a custom loop."
            )
        return self._readers

    def _suffixes(self) -> dict[Reader, str]:
        """Tells the logs of several optimizers apart."""
        suffixes: dict[Reader, str] = {}
        for reader in self._readers:
            suffix = f"_{reader.engine.optimizer.name}" if len(self._readers) > 1 else ""
            suffixes[reader] = _unused(suffix, suffixes.values())
        return suffixes

    def _keep(self, reader: Reader, record: Record) -> None:
        scalars = {}
        for index, variable in enumerate(reader.engine.require_built().variables):
            if is_overwritten(variable):  # Its "gradient" is its next value.
                continue
            if (name := self._names.get((reader, index))) is None:
                name = self._names[reader, index] = _unused(path_of(variable), self.history)
                self.history[name] = {key: [] for key in Record._fields}
            self.history[name]["update"].append(record.update)
            for key in _PER_VARIABLE:
                scalars[f"{key}/{name}"] = value = float(getattr(record, key)[index])
                self.history[name][key].append(value)
        if self._events:
            self._events.write(scalars, record.update)


def _unused(name: str, taken: Collection[str]) -> str:
    """Keras's paths and names need not be unique."""
    candidate, number = name, 0
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


def _nearest_wrapper(outer: Any, inner: Any) -> Any:
    """The loss-scale wrapper around `inner` that is `outer` or lies inside it, if any."""
    wrappers = [
        optimizer
        for optimizer in keras_internals.optimizers_in(outer)
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        and inner in keras_internals.optimizers_in(optimizer)
    ]
    return wrappers[-1] if wrappers else None


class Monitored(Plugin):
    """Traces the training step with the statistics that the present `fit` asks for."""

    _monitoring = Monitoring.OFF
    _monitor: GradientMonitor | None = None

    def on_fit_begin(self, fit: Fit) -> None:
        monitors = [cb for cb in fit.callbacks.callbacks if isinstance(cb, GradientMonitor)]
        if len(monitors) > 1:
            raise ValueError("`fit` takes only one GradientMonitor, which watches all optimizers.")
        engines = model_optimizers.engines_of(self.model)
        before = {self._monitoring, *(engine.monitoring for engine in engines)}
        for engine in engines:
            engine.monitoring = Monitoring.OFF
        if monitors:
            self._run(monitors[0], fit)
        self._monitoring = engines[0].monitoring if engines else Monitoring.OFF
        if before != {self._monitoring}:
            self.model.train_function = None

    def _run(self, monitor: GradientMonitor, fit: Fit) -> None:
        monitor.attach(*model_optimizers.trainers_of(self.model))
        self._monitor = monitor
        fit.on_exit.callback(setattr, self, "_monitor", None)
        fit.on_exit.callback(monitor.flush)
        # It runs first, so that the other callbacks get the logs wherever they are in the list.
        fit.add_first(
            keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(monitor.read()))
        )

    def make_train_function(self, proceed: MakeFunction, step: Step) -> Method:
        function = proceed(step)
        if self._monitoring != Monitoring.PER_VARIABLE:
            return function

        def recorded(iterator: Any) -> Any:
            if self._monitor is None:  # As in `train_on_batch`.
                return function(iterator)
            with self._monitor.step(self.model.steps_per_execution):
                return function(iterator)

        return recorded
