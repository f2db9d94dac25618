"""Checkpoints that all replicas write and read together."""
