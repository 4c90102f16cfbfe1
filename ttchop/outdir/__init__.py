"""The output folder on disk: where its files lie, which are ttchop's, and how they are replaced safely."""
