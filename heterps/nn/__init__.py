"""Torch modules over the tables, their autograd, and the optimizer that updates them."""
