"""What every fused optimizer is made of, whatever its rule. engine.py holds the parts together."""
