"""The front end for ready-made IR, in which each file stands where a module would."""
