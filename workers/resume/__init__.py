"""Continuing a job that was interrupted, and keeping two jobs off one target."""
