"""What a model gets from `compile` when its optimizer is fused."""
