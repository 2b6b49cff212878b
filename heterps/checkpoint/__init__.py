"""Saving, loading, deltas, and moving checkpoints to and from other formats."""
