"""Finds, describes and watches tensors, for the load, the capture and the trace alike."""
