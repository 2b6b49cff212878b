"""A training step on one device, beside the same step in other libraries."""
