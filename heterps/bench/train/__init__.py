"""The trainer, from files to updated weights."""
