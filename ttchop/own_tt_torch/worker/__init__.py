"""The package `tt_torch`."""
