"""Lightning modules and callbacks. They take tensors and plain arguments, never a config."""
