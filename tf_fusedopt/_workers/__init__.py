"""Keras's `fit` on several `tf.distribute` workers."""
