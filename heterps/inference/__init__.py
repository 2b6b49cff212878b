"""Copies of a model in which plain torch modules stand in for the tables."""
