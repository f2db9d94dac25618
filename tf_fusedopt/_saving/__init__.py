"""The state dict of an optimizer, and the files and lists that carry it."""
