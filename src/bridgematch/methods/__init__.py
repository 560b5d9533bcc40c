"""From settings and data to a module, its callbacks and the fitted model. One file per family."""
