"""All that replicas do together, over a `Communicator`."""
