"""A user's rule on matrices that has every kind of slot, and that rounding does not upset."""

import keras
import tensorflow as tf

import tf_fusedopt as fo


@keras.saving.register_keras_serializable("tests")
class RowScaled(fo.MatrixOptimizer):
    """Its momentum shares a name with AdamW's, and it reduces with no thought of stacks."""

    slots = {
        "momentum": fo.Slot(),
        "rows": fo.Slot(shape=lambda shape: shape[:1], initial=lambda w: tf.ones(w.shape[0])),
    }
    defaults = {"rho": 0.8}

    @staticmethod
    def formula(step, rho, beta_1):
        slots, g = step.slots, step.gradient
        slots["momentum"] = beta_1 * slots["momentum"] + g
        slots["rows"] = rho * slots["rows"] + (1 - rho) * tf.reduce_mean(g * g, 1)
        direction = slots["momentum"] / tf.sqrt(slots["rows"])[:, None]
        return step.weight - step.rate * direction / (1 + tf.norm(direction))
