"""Joining a job that torchrun, mpirun or srun has started."""

import atexit
import datetime
import functools
import os
import socket
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store, TCPStore

from heterps.backend import Device, resolve_device
from heterps.comm.job import exit_status, nccl, slurm
from heterps.comm.job.communicator import Communicator, job_of, set_default_communicator
from heterps.comm.job.deadlines import within
from heterps.comm.job.discovery import gpu_id
from heterps.comm.job.process_groups import destroy, handshake
from heterps.comm.job.topology import Topology
from heterps.comm.job.watchdog import Timeout, timeout_seconds
from heterps.errors import BackendError, PeerError

# The count of ranks of torchrun, of Open MPI, of MPICH and its descendants, and of srun.
_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_MESSAGE_BYTES = 320

# The store that this process last served. It outlasts close(), because a rank that closed sooner
# may already be joining again through it.
_served: list[TCPStore] = []


class _Membership(NamedTuple):
    """What a launcher tells a rank."""

    store: Store
    rank: int
    size: int
    local_rank: int


def _launched_by_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def _launched_by_mpi() -> bool:
    """srun can set PMI_SIZE too, to its count of tasks. Only mpirun sets MPI_LOCALNRANKS."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        return True
    of_srun = ("1", os.environ.get("SLURM_STEP_NUM_TASKS"))
    size = os.environ.get("PMI_SIZE")
    return size is not None and (size not in of_srun or "MPI_LOCALNRANKS" in os.environ)


def launched() -> bool:
    """Whether this process is a rank. The only task of a Slurm step is not."""
    return _launched_by_torchrun() or _launched_by_mpi() or slurm.current_task() is not None


def launcher_rank() -> int:
    """The rank that the environment gives this process, or else 0."""
    given = (os.environ.get(name, "") for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))
    return int(next(filter(str.isdecimal, given), 0))


def launcher_local_size() -> int:
    """How many ranks torchrun or mpirun has started on this machine, or else 1."""
    names = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
    return int(next(filter(str.isdecimal, (os.environ.get(name, "") for name in names)), 1))


def without_launcher(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment for a child process that must not take itself for a rank."""
    return {name: value for name, value in environment.items() if name not in _SIZES}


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


def _membership_from_environment(seconds: float) -> _Membership:
    rank, size, port = map(_setting, ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    if rank >= size or not os.environ.get("MASTER_ADDR"):
        raise ValueError(
            "$RANK must be below $WORLD_SIZE, and $MASTER_ADDR must name rank 0's host"
        )
    serve = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    store = _open_store(os.environ["MASTER_ADDR"], port, serve, seconds)
    return _Membership(store, rank, size, _setting("LOCAL_RANK", rank))


def _membership_from_slurm(task: slurm.Task, seconds: float) -> _Membership:
    host = os.environ.get("MASTER_ADDR") or slurm.first_host()
    store = _open_store(host, _setting("MASTER_PORT", task.port), task.rank == 0, seconds)
    # Should two steps have one port, a task of one must not pass for a task of the other.
    return _Membership(PrefixStore(task.step_name, store), task.rank, task.size, task.local_rank)


class _Mpi:
    """Under mpirun, MPI only tells the ranks where the job's key-value store is."""

    def __init__(self) -> None:
        try:
            import mpi4py

            if "mpi4py.MPI" not in sys.modules:
                mpi4py.rc.finalize = False
            from mpi4py import MPI
            from mpi4py.run import set_abort_status
        except (ImportError, RuntimeError) as error:
            raise BackendError(
                f"the job was started by mpirun, and mpi4py cannot be loaded ({error}); "
                'run `pip install "heterps[mpi]"`, or use torchrun'
            ) from error
        self._mpi: Any = MPI
        self._abort_at_exit = set_abort_status
        self.rank, self.size = MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size()
        self.ends_in_step: Callable[[], bool] = lambda: False
        atexit.unregister(_Mpi.leave)  # Of several init() calls, the last decides.
        atexit.register(_Mpi.leave, self, os.getpid(), mpi4py.rc.finalize is False)

    def leave(self, process: int, ours: bool) -> None:
        """MPI_Finalize waits for all ranks. A failed rank skips it, and mpirun ends the job."""
        if process != os.getpid() or self._mpi.Is_finalized():
            return
        failed = exit_status.has_raised() or not self.ends_in_step()
        if ours and not failed:
            self._mpi.Finalize()
        elif failed and not ours:  # The user's import has mpi4py finalize, unless it aborts.
            self._abort_at_exit(1)

    def gather(self, message: str, seconds: float) -> list[str]:
        own = np.frombuffer(message.encode().ljust(_MESSAGE_BYTES), np.uint8)
        messages = np.empty((self.size, _MESSAGE_BYTES), np.uint8)
        self._buffers = own, messages  # MPI may write to them after a timeout.
        request = self._mpi.COMM_WORLD.Iallgather(own, messages)
        deadline = time.monotonic() + seconds
        while not request.Test():
            if time.monotonic() > deadline:
                raise PeerError(
                    f"another rank did not reach rank {self.rank} during set-up, within the "
                    f"timeout of {seconds:g} s; every rank must call heterps.init()"
                )
            time.sleep(0.005)
        return [row.tobytes().decode().rstrip() for row in messages]

    def find_store(self, port: int, seconds: float) -> tuple[str, int, int]:
        """The host and port of rank 0's store, and this rank's place on its machine."""
        messages = [
            text.rsplit(" ", 1) for text in self.gather(f"{socket.gethostname()} {port}", seconds)
        ]
        hosts = [host for host, _ in messages]
        host = os.environ.get("MASTER_ADDR") or (hosts[0] if len(set(hosts)) > 1 else "127.0.0.1")
        return host, int(messages[0][1]), hosts[: self.rank].count(hosts[self.rank])


def _membership_from_mpi(mpi: _Mpi, seconds: float) -> _Membership:
    served = (
        _open_store("127.0.0.1", _setting("MASTER_PORT", 0), True, seconds)
        if mpi.rank == 0
        else None
    )
    host, port, local_rank = mpi.find_store(0 if served is None else served.port, seconds)
    store = _open_store(host, port, False, seconds) if served is None else served
    return _Membership(store, mpi.rank, mpi.size, local_rank)


def _local_rank_in_own_group() -> int | None:
    """Slurm's counts only if the group is of the tasks, and not of processes that they started."""
    if "LOCAL_RANK" in os.environ:
        return _setting("LOCAL_RANK")
    task = None if _launched_by_mpi() else slurm.current_task()
    return task.local_rank if task and task.size == dist.get_world_size() else None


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


def _init_process_group(
    membership: _Membership, device: torch.device, backend: str | None, seconds: float
) -> None:
    info = [gpu_id(device), os.environ.get("NCCL_HOSTID")]
    infos, store = handshake(membership.store, membership.rank, membership.size, info, seconds)
    if backend is None:  # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        apart = all(gpu for gpu, _ in infos) and len(set(map(tuple, infos))) == membership.size
        backend = "cpu:gloo,cuda:nccl" if apart and dist.is_nccl_available() else "gloo"
    timeout = datetime.timedelta(seconds=seconds)
    options: dict[str, Any] = {"rank": membership.rank, "world_size": membership.size}
    # On an older torch, a device_id would change how the program's own groups are made.
    if device.type == "cuda" and "nccl" in backend.lower() and nccl.needs_device():
        options["device_id"] = device
        # Of several ranks, the program's first call may be a send, in which the rest take no part.
        if membership.size == 1:
            options["pg_options"] = nccl.lazy_options(timeout)
    join = functools.partial(
        dist.init_process_group, backend, None, timeout, store=store, **options
    )
    try:  # NCCL connects with no deadline.
        within(seconds + 1, join, device) if "device_id" in options else join()
    except AssertionError as error:
        raise ValueError(f"backend={backend!r} is not registered with torch: {error}") from error
    except (TimeoutError, RuntimeError) as error:
        raise PeerError(
            f"rank {membership.rank} could not connect during set-up "
            f"({str(error) or f'within {seconds:g} s'}); between machines, check that "
            "$GLOO_SOCKET_IFNAME and $NCCL_SOCKET_IFNAME name a network that joins them"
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

    All ranks call it. It reads torchrun's environment, or asks MPI, or joins the tasks of a Slurm
    step, and makes torch's default process group unless there is one. With no launcher,
    the job is this process alone.

    Args:
        device: By default, the GPU of this rank's place on its machine, or the CPU if there is
            none; or the GPU that an existing process group has. A GPU becomes the current device.
        timeout: Seconds, or a timedelta, for any wait on a peer. By default it is $HETERPS_TIMEOUT,
            else that of an existing process group, else 600.
        backend: Any that torch.distributed knows. By default it is NCCL for ranks that have a GPU
            each, and gloo otherwise.
        rings: How many of `Communicator.rings` to make. All ranks give the same number.
        topology: By default it is found from the machines. All ranks give the same one.

    Raises:
        PeerError: A rank did not come within the timeout, or gave other options.

    Example:
        >>> with heterps.init() as job:
        ...     table = heterps.Embedding(16, name="item")  # Sharded over job.world_size ranks.
    """
    mpi, task, seconds = None, None, timeout_seconds(timeout)
    made = not dist.is_initialized()
    if made:
        membership = _Membership(HashStore(), 0, 1, 0)
        if _launched_by_torchrun():
            membership = _membership_from_environment(seconds)
        elif _launched_by_mpi():
            membership = _membership_from_mpi(mpi := _Mpi(), seconds)
        elif task := slurm.current_task():
            membership = _membership_from_slurm(task, seconds)
        device = _pick_device(device, membership.local_rank if launched() else None)
        _init_process_group(membership, device, backend, seconds)
    else:
        bound = dist.distributed_c10d._get_default_group().bound_device_id
        place = bound.index if bound and bound.type == "cuda" else _local_rank_in_own_group()
        device = _pick_device(device, place)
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
    set_default_communicator(communicator, world)
    if made:
        job_of(communicator).releases.append(functools.partial(destroy, world))
    if task is not None:
        job_of(communicator).releases.append(task.mark_joined())
    if mpi is not None:
        mpi.ends_in_step = job_of(communicator).ends_in_step
    return communicator
