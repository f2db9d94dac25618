"""Data-parallel training: all that replicas do together, through a `Communicator`'s collectives."""
