"""Benchmarks that check their answer, then time it beside a baseline and the hardware's limit."""
