"""What the user asks for, from flags, the environment and ttchop.toml: models, options and the store."""

from ttchop.config.toml import Config, load_config
from ttchop.records.options import CONFIG_FILE

__all__ = ["CONFIG_FILE", "Config", "load_config"]
