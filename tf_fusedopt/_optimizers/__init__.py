"""The public optimizers: each one's slots, arguments and formula."""
