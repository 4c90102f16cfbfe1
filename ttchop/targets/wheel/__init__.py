"""Runs translated scripts with Tenstorrent's `ttnn` wheel: on its mock card here, and for the sim target."""
