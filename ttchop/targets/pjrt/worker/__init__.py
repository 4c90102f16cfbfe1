"""The worker that holds a PJRT plugin. `main` is its entry point."""
