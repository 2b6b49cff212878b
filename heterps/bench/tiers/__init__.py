"""Benchmarks of tables that are larger than their device."""
