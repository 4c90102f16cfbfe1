"""The caches of builds, exports and verdicts, with their keys and the causes of a miss."""
