"""Embedding tables for PyTorch recommenders, keyed by raw 64-bit ids."""

from heterps import rules
from heterps.backend.text_keys import hash_keys
from heterps.checkpoint.folder import lock_folder
from heterps.checkpoint.load import load
from heterps.checkpoint.reader import read_extra
from heterps.checkpoint.removal import remove_checkpoint, remove_unused_parts
from heterps.checkpoint.save import save, save_delta
from heterps.checkpoint.stateful import Stateful
from heterps.comm.dense.allreduce import CustomAllreduce, allreduce_hook
from heterps.comm.heter_comm import HeterComm
from heterps.comm.job.communicator import Communicator
from heterps.comm.job.launch import init
from heterps.comm.job.ring import Ring
from heterps.comm.job.topology import Path, Topology
from heterps.engine.unique import dedup, merge_grad
from heterps.errors import (
    BackendError,
    BatchError,
    CapacityError,
    CheckpointError,
    Error,
    PeerError,
    RequestError,
    ServerError,
    StateError,
)
from heterps.inference.conversion import for_inference
from heterps.nn.inputs import SparseBatch
from heterps.nn.join import join
from heterps.nn.modules import Embedding, EmbeddingBagCollection, EmbeddingCollection
from heterps.nn.optimizer import Optimizer, dense_parameters
from heterps.nn.state import local_state_dict
from heterps.paths import StorePath, as_path
from heterps.serving.client import Client
from heterps.table.config import Constant, Normal, TableConfig, Uniform
from heterps.table.hash_table import HashTable
from heterps.table.storage import Storage

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "BatchError",
    "CapacityError",
    "CheckpointError",
    "Client",
    "Communicator",
    "Constant",
    "CustomAllreduce",
    "Embedding",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "Error",
    "HashTable",
    "HeterComm",
    "Normal",
    "Optimizer",
    "Path",
    "PeerError",
    "RequestError",
    "Ring",
    "ServerError",
    "SparseBatch",
    "StateError",
    "Stateful",
    "Storage",
    "StorePath",
    "TableConfig",
    "Topology",
    "Uniform",
    "allreduce_hook",
    "as_path",
    "dedup",
    "dense_parameters",
    "for_inference",
    "hash_keys",
    "init",
    "join",
    "load",
    "local_state_dict",
    "lock_folder",
    "merge_grad",
    "read_extra",
    "remove_checkpoint",
    "remove_unused_parts",
    "rules",
    "save",
    "save_delta",
]
