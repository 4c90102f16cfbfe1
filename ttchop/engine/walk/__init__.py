"""Goes down a loaded model's calls, and has each exported and tested."""
