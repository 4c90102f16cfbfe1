"""Front ends, which turn a PyTorch model or files of IR into StableHLO programs."""
