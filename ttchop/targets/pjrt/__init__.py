"""What the targets that are reached through a PJRT client share."""
