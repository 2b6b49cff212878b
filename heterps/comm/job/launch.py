"""Joining a job that torchrun or mpirun has started."""

import datetime
import functools
import os
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, Store, TCPStore

from heterps.backend import Device, resolve_device
from heterps.comm.job.communicator import Communicator, make_usual
from heterps.comm.job.discovery import gpu_id
from heterps.comm.job.groups import destroy
from heterps.comm.job.handshake import handshake
from heterps.comm.job.mpi import Mpi, launched_by_mpi
from heterps.comm.job.topology import Topology
from heterps.comm.job.watch import Timeout, timeout_seconds, within
from heterps.errors import PeerError

# The store that this process last served. It outlasts close(), because a rank that closed sooner
# may already be joining again through it.
_served: list[TCPStore] = []


class _Seat(NamedTuple):
    store: Store
    rank: int
    size: int
    local_rank: int


def _launched_by_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def launched() -> bool:
    return _launched_by_torchrun() or launched_by_mpi()


def _setting(name: str, default: int | None = None) -> int:
    text = os.environ.get(name, "" if default is None else str(default))
    if not text.isdecimal():
        raise ValueError(f"${name} is {text!r}; set it to a whole number, or use torchrun")
    return int(text)


def _open_store(host: str, port: int, serve: bool, seconds: float) -> TCPStore:
    timeout = datetime.timedelta(seconds=seconds)

    def connect() -> TCPStore:
        return TCPStore(host, port, None, serve, timeout, False, multi_tenant=True)

    try:
        store = within(seconds, connect)
    except (TimeoutError, RuntimeError) as error:
        raise PeerError(
            f"the store of rank 0 at {host}:{port} could not be {'opened' if serve else 'reached'} "
            f"during set-up ({error!r}); check MASTER_ADDR and MASTER_PORT, and that rank 0 runs"
        ) from error
    if serve:
        _served[:] = [store]
    return store


def _seat_from_environment(seconds: float) -> _Seat:
    rank, size, port = map(_setting, ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    if rank >= size or not os.environ.get("MASTER_ADDR"):
        raise ValueError(
            "$RANK must be below $WORLD_SIZE, and $MASTER_ADDR must name rank 0's host"
        )
    serve = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    store = _open_store(os.environ["MASTER_ADDR"], port, serve, seconds)
    return _Seat(store, rank, size, _setting("LOCAL_RANK", rank))


def _seat_from_mpi(mpi: Mpi, seconds: float) -> _Seat:
    served = (
        _open_store("127.0.0.1", _setting("MASTER_PORT", 0), True, seconds)
        if mpi.rank == 0
        else None
    )
    host, port, local_rank = mpi.find_store(0 if served is None else served.port, seconds)
    store = _open_store(host, port, False, seconds) if served is None else served
    return _Seat(store, mpi.rank, mpi.size, local_rank)


def _pick_device(device: Device, local_rank: int | None) -> torch.device:
    chosen = resolve_device(device)
    if chosen.type == "cpu":
        return chosen
    named = isinstance(device, int) or (
        device is not None and torch.device(device).index is not None
    )
    if not named and local_rank is not None:
        chosen = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(chosen)
    return chosen


def _start_group(seat: _Seat, device: torch.device, backend: str | None, seconds: float) -> None:
    news = [gpu_id(device), os.environ.get("NCCL_HOSTID")]
    heard, store = handshake(seat.store, seat.rank, seat.size, news, seconds)
    if backend is None:  # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        apart = all(gpu for gpu, _ in heard) and len(set(map(tuple, heard))) == seat.size
        backend = "cpu:gloo,cuda:nccl" if apart and dist.is_nccl_available() else "gloo"
    timeout = datetime.timedelta(seconds=seconds)
    try:
        dist.init_process_group(
            backend, store=store, rank=seat.rank, world_size=seat.size, timeout=timeout
        )
    except AssertionError as error:
        raise ValueError(f"backend={backend!r} is not registered with torch: {error}") from error
    except RuntimeError as error:
        raise PeerError(
            f"rank {seat.rank} could not connect during set-up ({error}); between machines, "
            "check that $GLOO_SOCKET_IFNAME names a network that joins them"
        ) from error


def init(
    *,
    device: Device = None,
    timeout: Timeout = None,
    backend: str | None = None,
    rings: int = 1,
    topology: Topology | None = None,
) -> Communicator:
    """Joins the job, and returns the Communicator that `group=None` means from now on.

    It makes torch's default process group unless there is one; with no launcher, that holds this
    process alone. `device` is by default the GPU of this rank's place on its machine, which becomes
    the current one. `backend` is torch's: by default NCCL for GPUs, and gloo otherwise.
    The other arguments are the Communicator's.
    """
    mpi, seconds = None, timeout_seconds(timeout)
    made = not dist.is_initialized()
    if made:
        seat = _Seat(HashStore(), 0, 1, 0)
        if _launched_by_torchrun():
            seat = _seat_from_environment(seconds)
        elif launched_by_mpi():
            seat = _seat_from_mpi(mpi := Mpi(), seconds)
        device = _pick_device(device, seat.local_rank if launched() else None)
        _start_group(seat, device, backend, seconds)
    else:
        device = _pick_device(
            device, _setting("LOCAL_RANK") if "LOCAL_RANK" in os.environ else None
        )
    world = dist.distributed_c10d._get_default_group()
    try:
        communicator = Communicator(
            world,
            device=device,
            timeout=seconds if made else timeout,
            rings=rings,
            topology=topology,
        )
    except Exception:
        if made:
            dist.destroy_process_group()
        raise
    make_usual(communicator, world)
    if made:
        communicator._releases.append(functools.partial(destroy, world))
    if mpi is not None:
        mpi.ends_well = communicator._ends_in_step
    return communicator
