"""Our callbacks, and the hooks in a Keras model's `compile`, `fit` and other methods."""
