"""Makes the copies of records that may leave the machine: for a shared cache, a reproducer or a log."""
