"""Test programs on a toolchain. Nothing outside this folder knows which plugin is loaded."""
