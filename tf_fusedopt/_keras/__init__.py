"""What a model gets from `compile`, and our callbacks."""
