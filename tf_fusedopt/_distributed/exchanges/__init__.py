"""Exchanges: the ways in which replicas communicate in an update. base.py tells how to add one."""
