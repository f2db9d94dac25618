"""How the replicas' gradients become their updates. base.py tells how to add an exchange."""
