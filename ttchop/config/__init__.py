"""Reads the models, options and store that a user asks for, from flags, the environment and ttchop.toml."""
