"""Cut StableHLO into stand-alone programs. Runs in workers only, as it loads jaxlib."""
