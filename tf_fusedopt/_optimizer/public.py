"""What the public optimizer classes share."""

from __future__ import annotations

from typing import TypeVar

import keras

from tf_fusedopt import _compat

Class = TypeVar("Class", bound=type)
# The stock optimizers' steps are made of these.
_NEVER_CALLED = (
    *("update_step", "_backend_update_step", "_backend_apply_gradients", "_clip_gradients"),
    *("_apply_weight_decay", "_use_weight_decay", "assign", "assign_add", "assign_sub"),
    *("_muon_update_step", "_adamw_update_step", "lr_adjust", "zeropower_via_newtonschulz5"),
    *("transpose_last_axis", "_rms"),
)


def serializable(cls: Class) -> Class:
    # Saved models and pickles name the module, and must not depend on the inner ones.
    cls.__module__ = "tf_fusedopt"
    if issubclass(cls, _compat.KerasOptimizer):
        _compat.register_name(cls)
    return keras.saving.register_keras_serializable(package="tf_fusedopt")(cls)


def refuse_overrides(cls: type) -> None:
    if hasattr(cls, "formula") and not hasattr(cls, "_KERNELS"):
        raise TypeError(f"{cls.__name__} has a `formula`, but is no `ElementwiseOptimizer`.")
    for name in _NEVER_CALLED:
        owner = next((each for each in cls.__mro__ if name in vars(each)), None)
        if owner and owner.__module__.partition(".")[0] not in ("tf_fusedopt", "keras"):
            raise TypeError(
                f"{owner.__name__} overrides `{name}`, which a fused step never calls. Override "
                "`apply` to change the gradients, or subclass the stock optimizer."
            )


def refuse_horovods_wrapper(cls: type) -> None:
    """That wrapper is a subclass that is made on the spot, with this method."""
    if "_allreduce" in vars(cls):
        raise TypeError(
            "Horovod's own DistributedOptimizer does not reduce gradients under Keras 3, so the "
            "ranks would drift apart. Use `import tf_fusedopt.horovod as hvd` in place of "
            "`import horovod.tensorflow.keras as hvd`."
        )
