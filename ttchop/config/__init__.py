"""Reads the models, options and store that a user asks for, from flags, the environment and ttchop.toml."""

from ttchop.config.toml import Config, load_config
from ttchop.records.options import CONFIG_FILE

__all__ = ["CONFIG_FILE", "Config", "load_config"]
