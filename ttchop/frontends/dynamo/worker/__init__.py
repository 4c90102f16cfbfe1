"""A backend for torch.compile that follows tt-xla 95c1c1ce's. docs/front-ends.md lists its passes."""
