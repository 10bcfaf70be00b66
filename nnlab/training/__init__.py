"""One pure step, the compiled loops over it, and `fit`."""
