"""Embedding tables for PyTorch recommenders, keyed by raw 64-bit ids."""

from heterps import rules
from heterps.comm.heter_comm import HeterComm
from heterps.errors import BackendError, BatchError, CapacityError, Error, StateError
from heterps.nn.modules import Embedding, EmbeddingBagCollection, EmbeddingCollection
from heterps.nn.optimizer import Optimizer
from heterps.nn.sparse_batch import SparseBatch
from heterps.table.config import TableConfig
from heterps.table.distinct import dedup, merge_grad
from heterps.table.hash_table import HashTable
from heterps.table.initializers import Constant, Normal, Uniform

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "BatchError",
    "CapacityError",
    "Constant",
    "Embedding",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "Error",
    "HashTable",
    "HeterComm",
    "Normal",
    "Optimizer",
    "SparseBatch",
    "StateError",
    "TableConfig",
    "Uniform",
    "dedup",
    "merge_grad",
    "rules",
]
