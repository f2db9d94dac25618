"""The code that all fused optimizers share, whatever their formula. Start at engine.py."""
