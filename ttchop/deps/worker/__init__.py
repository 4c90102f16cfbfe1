"""Records dependencies from inside the worker that holds the model."""
