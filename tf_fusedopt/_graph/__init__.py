"""What is read from a traced graph, or changed in it."""
