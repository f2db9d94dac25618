"""Tells users of tf_keras, which is Keras 2, that they need Keras 3."""

from __future__ import annotations

import sys

_REMEDY = (
    "tf_fusedopt needs Keras 3: build the model and its optimizer with `import keras`, and not "
    "with tf_keras, which is also what `tf.keras` gives under TF_USE_LEGACY_KERAS"
)


def refuse(model_or_optimizer: object) -> None:
    cls = type(model_or_optimizer)
    if any(base.__module__.startswith("tf_keras.") for base in cls.__mro__):
        raise TypeError(f"This {cls.__name__} is of Keras 2. {_REMEDY}.")


def describe(optimizer: object) -> str:
    """Returns the text for an optimizer's `__str__`, with advice if tf_keras is imported.

    That text is all that tf_keras's `compile` shows of an optimizer that it refuses.
    """
    return f"{optimizer!r} ({_REMEDY})" if "tf_keras" in sys.modules else repr(optimizer)
