"""Describes, creates and shards the variables that hold an optimizer's state."""
