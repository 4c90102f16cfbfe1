"""The engine: it decides what work a build needs, has workers do it, and makes the record of the run."""
