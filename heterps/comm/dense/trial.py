"""The allreduce's check of itself against the group's library."""

import itertools

import torch

from heterps.backend import Backend
from heterps.backend.dense import MOST_RANKS, Message
from heterps.backend.operands import ELEMENTS
from heterps.comm.dense.workspace import Workspace
from heterps.comm.job.communicator import Communicator
from heterps.errors import BackendError

# Several spans, and a last pack that is not whole.
_ELEMENTS = 8191
TRIAL_PACKS = Message(_ELEMENTS, torch.float32).packs

# The third call uses the first one's memory again, so stale caches would show.
_ONE_SHOT = (True, True, True, False, False)


def load_kernels(backend: Backend, ranks: int) -> None:
    """Loading waits for the whole GPU, so ranks that share one must not do it within a call."""
    for dtype in ELEMENTS if ranks <= MOST_RANKS else ():
        message = Message(_ELEMENTS, dtype)
        backend.load(message.kernel, message.format(ranks))


def try_allreduce(communicator: Communicator, backend: Backend, workspace: Workspace) -> None:
    """Raises BackendError on a rank that gets a wrong sum."""
    cases = list(itertools.product(ELEMENTS, _ONE_SHOT))
    generator = torch.Generator("cpu").manual_seed(communicator.rank)
    shape = (len(cases), _ELEMENTS)
    # Small whole numbers have one sum, in whatever order the library adds them.
    terms = torch.randint(-99, 100, shape, generator=generator, device="cpu").to(backend.device)
    expected = communicator.all_reduce(terms.float())
    tensors = [its.to(dtype) for its, (dtype, _) in zip(terms, cases, strict=True)]
    plans = [workspace.plan(Message(_ELEMENTS, dtype), one_shot) for dtype, one_shot in cases]
    communicator._roll_call.call("the check of CustomAllreduce")
    for plan, tensor in zip(plans, tensors, strict=True):
        workspace.run(plan, tensor)
    backend.runtime.event().synchronize()
    workspace.fault.check_peers()
    communicator._roll_call.call("the end of the check of CustomAllreduce")
    for plan, found, sums in zip(plans, tensors, expected, strict=True):
        if not torch.equal(found, sums.to(found.dtype)):
            library = communicator._library_for(backend.device)
            raise BackendError(f"a {plan.path} sum of {found.dtype} differed from {library}'s")
