"""Rows beyond the device: budgets, frames on the device, berths on the host, and the disk."""
