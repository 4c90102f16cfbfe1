"""`ttchop replay`: tests a recorded program or ATen call again, without its model."""
