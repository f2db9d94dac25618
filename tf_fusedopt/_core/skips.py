"""Reads how many updates an optimizer has skipped for inf or NaN, and which variable had them.

An `Engine` is the object inside a fused optimizer that holds its state.
"""

from __future__ import annotations

import math

from tf_fusedopt._backends import nonfinite
from tf_fusedopt._core.engine import Engine
from tf_fusedopt._state.layout import LOCAL_UPDATES, SQUARE_SUMS
from tf_fusedopt._state.variables import assign_copies, path_of, value_of


def applied_and_skipped(engine: Engine) -> tuple[float, float]:
    """Counts the applied and the skipped updates. A skip on only some replicas is a fraction."""
    applied = int(value_of(engine.base.micro_step)) // engine.config.accumulation_steps
    skipped = float(value_of(engine.state["skipped_steps"]))
    if engine.built and engine.built.skips_alone:
        # With `LocalUpdates` a skipped step advances the step count too, and the skips are known
        # only once the replicas have synchronized. Updates since then are not counted yet.
        skipped /= engine.communicator.size
        return applied - int(value_of(engine.state[LOCAL_UPDATES.name])) - skipped, skipped
    return applied, skipped


def take_culprit(engine: Engine) -> str | None:
    """The path of a variable whose gradient was not finite since the last call, if any.

    A step sums the gradients' squared norms in the state, where a non-finite one leaves a NaN that
    encodes its variable's index. This reads that sum and resets it.
    """
    variables, culprits = engine.built.variables if engine.built else [], []
    for replica in engine.state.replicas:
        if not math.isfinite(total := float(value_of(replica[SQUARE_SUMS.role]))):
            assign_copies(replica[SQUARE_SUMS.role], 0)
            if (index := nonfinite.index_in(total)) is not None and index < len(variables):
                culprits.append(path_of(variables[index]))
    return culprits[0] if culprits else None
