"""Gets a model and its inputs from what the user names: two functions, a loader, or a Hugging Face model."""
