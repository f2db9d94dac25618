"""Races Muon against Keras's tuned AdamW, through plain `compile` and `fit`."""
