"""Triton leaves, and what moves strips to them. Importing this package needs the gpu extra."""
