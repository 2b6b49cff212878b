"""The sparse optimizers that a table can have."""

from heterps.table.rules import SGD, Adagrad, Adam, Ctr, Ftrl, RowWiseAdagrad

__all__ = ["SGD", "Adagrad", "Adam", "Ctr", "Ftrl", "RowWiseAdagrad"]
