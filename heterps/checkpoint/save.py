"""heterps.save and heterps.save_delta."""

from concurrent.futures import Future
from typing import Any, Literal, overload

import torch

from heterps.checkpoint.background import BackgroundSave
from heterps.checkpoint.saver import Saver, Values
from heterps.checkpoint.target import Model
from heterps.comm.heter_comm import HeterComm
from heterps.paths import AnyPath, PathLike


@overload
def save(
    path: PathLike,
    model: Model,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    extra: Any = None,
    example: tuple[Any, ...] | None = None,
    background: Literal[True],
) -> Future[None]: ...


@overload
def save(
    path: PathLike,
    model: Model,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    extra: Any = None,
    example: tuple[Any, ...] | None = None,
    background: bool = False,
) -> Future[None] | None: ...


def save(
    path: PathLike,
    model: Model,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    extra: Any = None,
    example: tuple[Any, ...] | None = None,
    background: bool = False,
) -> Future[None] | None:
    """Writes the tables, the dense model and the optimizer as a checkpoint. All ranks call it.

    The folder holds the whole of the old checkpoint until it holds the whole of the new. Any thread
    may save, and so may a signal handler. The checkpoint holds one whole step, and other threads'
    calls on the tables wait until this call has returned.

    Args:
        path: A folder that all ranks can reach, or the URL of one in an object store.
        model: A module that holds heterps modules, or a `HeterComm`.
        optimizer: Its state is saved too.
        extra: What `load` will return: numbers, strings, bytes, tensors and arrays, in lists,
            tuples, sets and dictionaries.
        example: A tuple of arguments for the model's forward. The checkpoint then holds that
            forward as a program, and `heterps serve` scores with it. The example is not stored.
        background: Copies all of that to host memory, and leaves the writing to other threads. It
            waits only for what does not fit. A later save or load waits for it, and so does exit.

    Returns:
        With `background`, a future that is done once the checkpoint is committed. If the save fails
        and the future is not asked, the next save or load raises the error.

    Example:
        >>> saving = heterps.save("model", model, optimizer, extra={"epoch": 3}, background=True)
        >>> train(model)
        >>> saving.result()
    """
    return Saver(model, False, example, background).run(path, optimizer, extra)


@overload
def save_delta(
    path: PathLike,
    model: Model,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    extra: Any = None,
    example: tuple[Any, ...] | None = None,
    background: Literal[True],
) -> Future[None]: ...


@overload
def save_delta(
    path: PathLike,
    model: Model,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    extra: Any = None,
    example: tuple[Any, ...] | None = None,
    background: bool = False,
) -> Future[None] | None: ...


def save_delta(
    path: PathLike,
    model: Model,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    extra: Any = None,
    example: tuple[Any, ...] | None = None,
    background: bool = False,
) -> Future[None] | None:
    """As `save`, but of the tables only the rows that have changed and the keys that have gone.

    It applies to the last delta, or else to the first checkpoint that the model saved or loaded,
    and to each full checkpoint since. Each delta needs a folder of its own. If one fails, the next
    holds its changes too. `example` is by default the last that this model was saved with.

    Example:
        >>> heterps.save("day0", model)
        >>> train(model)
        >>> heterps.save_delta("day1", model, background=True)
    """
    return Saver(model, True, example, background).run(path, optimizer, extra)


def begin_save_with(path: AnyPath, comm: HeterComm, values: Values) -> BackgroundSave:
    """As a background `save`, with the other files as they are given. Each comes from one rank."""
    saving = Saver(comm, False, None, background=True).run(path, None, None, values)
    assert saving is not None
    return saving
