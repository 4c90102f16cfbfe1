"""--try-workarounds: the search for a way round each finding, its trials, and how they are judged."""
