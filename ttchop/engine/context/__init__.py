"""What every step of a build works from: the session, its settings, its state and its workers."""
