"""What replicas do together at the end of a window."""
