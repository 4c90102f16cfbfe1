"""Keeps released names importable from here. They are defined in `ttchop.outdir.layout`."""

from ttchop.outdir.layout import RUN_FILE, model_folders, repro_folder

__all__ = ["RUN_FILE", "model_folders", "repro_folder"]
