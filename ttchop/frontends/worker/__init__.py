"""The worker that holds a PyTorch model. `main` is its entry point."""
