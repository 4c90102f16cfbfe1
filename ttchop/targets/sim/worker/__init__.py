"""The worker that runs scripts on the simulator and checks their numbers. `main` is its entry point."""
