"""What every fused optimizer is made of, whatever its rule."""
