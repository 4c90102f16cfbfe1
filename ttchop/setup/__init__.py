"""Installs what `--target sim` needs. `sim.set_up` is the way in."""
