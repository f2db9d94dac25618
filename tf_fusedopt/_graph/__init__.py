"""Inspects and rewrites the graph that `tf.function` traces for a training step."""
