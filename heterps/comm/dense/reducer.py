"""One rank's end of a CustomAllreduce on several: it chooses what carries each call."""

import functools
import itertools
from collections import Counter

import torch
from torch import Tensor

from heterps.backend import Backend
from heterps.backend.allreduce_ops import (
    MOST_RANKS,
    PACK_BYTES,
    Message,
    Norm,
    add_norm,
    most_channels,
)
from heterps.backend.operands import ELEMENTS, ceil_div
from heterps.comm.dense.workspace import LibraryAllreduce, Place, Plan, Workspace
from heterps.comm.exchange.peer_link import lose_peer, peer_memory_problem
from heterps.comm.job.communicator import Communicator, first_problem, job_of, require_same
from heterps.comm.job.discovery import gpu_id, require_nvlink
from heterps.errors import BackendError, CapacityError, StateError
from heterps.table.context import Fault, in_turn

# One shot reads more from peers than two, and saves a barrier. NVLink moves about this much in the
# time of one, going by its published rate.
_BYTES_OF_A_BARRIER = 2**20

_MOST_PLANS = 1024

# The self-test's messages have several spans, and a last pack that is not whole.
_SELF_TEST_ELEMENTS = 8191
_SELF_TEST_PACKS = Message(_SELF_TEST_ELEMENTS, torch.float32).packs

# The third call uses the first one's memory again, so stale caches would show.
_SELF_TEST_ONE_SHOT = (True, True, True, False, False)


def one_shot_limit(ranks: int, sum_width: int) -> int:
    """`sum_width` is the bytes of a gathered sum, over those of a term."""
    extra = (ranks - 1) * (1 - (1 + sum_width) / ranks)
    most = 2 * _BYTES_OF_A_BARRIER  # Past this, the copy that two shots can save matters more.
    return min(int(_BYTES_OF_A_BARRIER / extra), most) if extra > 0 else most


def _describe(message: Message, place: Place | None) -> str:
    name, dtype = "all_reduce", str(message.dtype).removeprefix("torch.")
    what = f"{'mean' if message.divisor > 1 else 'sum'} of {message.elements} {dtype}"
    if message.hidden:
        name, what = "all_reduce_rms_norm", f"{what} in rows of {message.hidden}"
    where = "" if place is None else f" at byte {place.offset} of buffer {place.buffer}"
    return f"{name}({what}{where})"


class Reducer:
    def __init__(
        self,
        communicator: Communicator,
        backend: Backend,
        max_bytes: int,
        one_shot_bytes: int | None,
    ) -> None:
        job = self._job = job_of(communicator)
        self._backend, self._watchdog = backend, job.watchdog
        self._max_bytes, ranks = max_bytes, communicator.world_size
        self._one_shot_bytes = {
            width: one_shot_limit(ranks, width) if one_shot_bytes is None else one_shot_bytes
            for width in (1, 2)
        }
        self._rendezvous = job.rendezvous
        self._multi_node = len(communicator.topology.nodes) > 1
        self._rendezvous.call("the set-up of CustomAllreduce")
        self._name = f"{self._rendezvous.number}:"
        options = f"device {backend.device.type!r}, {max_bytes=} and {one_shot_bytes=}"
        require_same("their CustomAllreduce", job.gather([options]))

        self._fault = Fault(backend)
        self._fault.lose_peer = functools.partial(lose_peer, self._watchdog)
        self._library = LibraryAllreduce(communicator, communicator, backend)
        self._on_gloo = job.library_for(backend.device) == "gloo"
        self._workspace: Workspace | None = None
        self._plans: dict[tuple[Message, Place | None], Plan] = {}
        self._follow_last_call = backend.runtime.sequence()
        self.calls: Counter[str] = Counter()
        with self._watchdog.moving("the set-up of CustomAllreduce", backend.runtime):
            self.fallback = self._open_workspace(communicator)
        # Kernels notice by themselves that ranks are out of step, but a library may crash on it.
        # A CPU's host waits in any case, and a rendezvous notices at once that a peer has exited.
        on_cpu = backend.device.type == "cpu"
        self.uses_rendezvous = on_cpu or bool(self.fallback) or (self._multi_node and self._on_gloo)
        self._only_launches = not (on_cpu or self._multi_node)

    def _open_workspace(self, communicator: Communicator) -> str | None:
        """Returns the reason if the job can have none."""
        job, backend = self._job, self._backend
        job.exports.free_unmapped(job.gather)
        _load_kernels(backend, communicator.inner.world_size)
        gpus = job.gather(gpu_id(backend.device))
        channels = min(job.gather(most_channels(backend, gpus.count(gpus[communicator.rank]))))
        packs = max(ceil_div(self._max_bytes, PACK_BYTES), _SELF_TEST_PACKS)
        opened: list[Workspace] = []
        instead = f"CustomAllreduce uses {job.library_for(backend.device)} for every call"
        for attempt in (
            lambda: require_nvlink([gpus[rank] for rank in communicator.inner.ranks]),
            lambda: opened.append(Workspace(communicator, backend, self._fault, packs, channels)),
            lambda: _self_test(communicator, backend, opened[0]),
        ):
            if problem := peer_memory_problem(job, attempt, instead):
                self._library.all_reduce(backend.floats(1).zero_())  # A capture cannot connect.
                return problem
        self._workspace = opened[0]
        return None

    @property
    def size(self) -> int:
        return self._workspace.size if self._workspace else 0

    def check(self) -> None:
        self._fault.check_peers()
        self._watchdog.check()

    def wait(self) -> None:
        self._follow_last_call()
        self._backend.runtime.event().synchronize()

    def close(self) -> None:
        self.wait()
        self._workspace, self._plans = None, {}
        if not self._watchdog.reported:
            self._fault.check_peers() if self._watchdog.closed else self.check()

    def register(self, size: int) -> Tensor | None:
        """Bytes that peers can read, if there is peer memory."""
        return in_turn(self._rendezvous.threads.guard, self._register, size)

    def _register(self, size: int) -> Tensor | None:
        self.check()
        if self._backend.runtime.capturing():
            raise StateError("buffer() cannot be captured in a CUDA graph; call it before")
        self._rendezvous.call(f"buffer({size} bytes)", self._name)
        if self._workspace is None:
            return None
        problem = None
        with self._watchdog.moving("buffer()", self._backend.runtime):
            try:
                window = self._workspace.open_buffer(size)
            except BackendError as error:
                problem = str(error)
            problem = first_problem(self._job.gather(problem))
        if problem:
            raise CapacityError(f"the buffer could not be made ({problem}); ask for a smaller one")
        return self._workspace.register(window, size)

    def reduce(self, message: Message, tensor: Tensor, norm: Norm | None = None) -> None:
        """`tensor` is contiguous. It takes the result, unless there is a norm."""
        self.check()
        self._follow_last_call()
        workspace, (plan, place) = self._workspace, self._plan(message, tensor)
        if workspace and plan and self._only_launches:
            self.calls[plan.path] += 1
            self._watchdog.latest = "all_reduce_rms_norm()" if norm else "all_reduce()"
            return workspace.run(plan, tensor, norm)
        guard = self._rendezvous.threads.guard
        in_turn(guard, self._reduce_with_hosts, message, tensor, norm, plan, place)

    def _reduce_with_hosts(
        self,
        message: Message,
        tensor: Tensor,
        norm: Norm | None,
        plan: Plan | None,
        place: Place | None,
    ) -> None:
        operation, runtime = _describe(message, place), self._backend.runtime
        if self._on_gloo and runtime.capturing():
            raise StateError(
                f"{operation} goes through gloo, which cannot be captured in a CUDA graph; that "
                "needs NCCL, or else one node with peer memory, and at most max_bytes"
            )
        if self.uses_rendezvous or plan is None:
            self._rendezvous.call(operation, self._name)
        self.calls[plan.path if plan else "library"] += 1
        with self._watchdog.moving(operation, runtime):
            if self._workspace and plan:
                self._workspace.run(plan, tensor, norm)
            elif message.elements:
                self._reduce_by_library(message, tensor, norm)
            self.check()

    def _plan(self, message: Message, tensor: Tensor) -> tuple[Plan | None, Place | None]:
        """No plan, if the message is the library's."""
        workspace, size = self._workspace, tensor.nbytes
        if workspace is None or size > self._max_bytes:
            return None, None
        sum_width = 4 // tensor.itemsize if message.hidden else 1
        # Even from a registered buffer, one shot makes its copy: that costs less than a barrier.
        one_shot = size <= self._one_shot_bytes[sum_width] and not self._multi_node
        place = None if one_shot or not size else workspace.place(tensor, message.hidden)
        if (plan := self._plans.get((message, place))) is None:
            if message.packs > workspace.packs:  # Its rows are padded.
                return None, None
            if len(self._plans) == _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[message, place] = workspace.plan(message, one_shot, place)
        return plan, place

    def _reduce_by_library(self, message: Message, tensor: Tensor, norm: Norm | None) -> None:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            sums = tensor.to(torch.float32, copy=norm is not None)
            self._library.all_reduce(sums)
            if norm is not None:
                return add_norm(self._backend, sums, norm)
            if message.divisor > 1:
                sums /= message.divisor
            if sums is not tensor:
                tensor.copy_(sums)


def _load_kernels(backend: Backend, ranks: int) -> None:
    """Loading waits for the whole GPU, so ranks that share one must not do it within a call."""
    for dtype in ELEMENTS if ranks <= MOST_RANKS else ():
        message = Message(_SELF_TEST_ELEMENTS, dtype)
        backend.runtime.kernel(message.kernel, message.format(ranks))


def _self_test(communicator: Communicator, backend: Backend, workspace: Workspace) -> None:
    """Raises BackendError on a rank that gets another sum than the library's."""
    job = job_of(communicator)
    cases = list(itertools.product(ELEMENTS, _SELF_TEST_ONE_SHOT))
    generator = torch.Generator("cpu").manual_seed(communicator.rank)
    shape = (len(cases), _SELF_TEST_ELEMENTS)
    # Small whole numbers have one sum, in whatever order the library adds them.
    terms = torch.randint(-99, 100, shape, generator=generator, device="cpu").to(backend.device)
    expected = communicator.all_reduce(terms.float())
    tensors = [row.to(dtype) for row, (dtype, _) in zip(terms, cases, strict=True)]
    plans = [
        workspace.plan(Message(_SELF_TEST_ELEMENTS, dtype), one_shot) for dtype, one_shot in cases
    ]
    job.rendezvous.call("the check of CustomAllreduce")
    for plan, tensor in zip(plans, tensors, strict=True):
        workspace.run(plan, tensor)
    backend.runtime.event().synchronize()
    workspace.fault.check_peers()
    job.rendezvous.call("the end of the check of CustomAllreduce")
    for plan, found, sums in zip(plans, tensors, expected, strict=True):
        if not torch.equal(found, sums.to(found.dtype)):
            library = job.library_for(backend.device)
            raise BackendError(f"a {plan.path} sum of {found.dtype} differed from {library}'s")
