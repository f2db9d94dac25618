"""`GradientMonitor`: the callback, its plugin for `fit`, its report and its TensorBoard files."""
