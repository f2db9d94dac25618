"""One replica's optimizer step, from taking the gradients in `apply` to counting the step."""
