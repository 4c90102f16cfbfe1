"""The tt front end, which exports through Tenstorrent's own `torch.compile(backend="tt")`."""
