"""All that is written from a run: the output folder, its pages and its reproducers."""
