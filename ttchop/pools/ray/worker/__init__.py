"""The processes that load Ray: the driver on this machine, and an actor for each card."""
