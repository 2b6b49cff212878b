"""The gradients that backward has recorded for one HeterComm.

GradScaler, `zero_grad()` and torch's clipping see only `.grad`. The stand-in's gradient is the L2
norm of the recorded gradients, worked out when it is first read. So it is not finite exactly when
they are not, and whatever it is multiplied by, they are multiplied by when applied.
"""

import itertools
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from heterps.backend.lock import Guard, Lock
from heterps.comm.heter_comm import HeterComm, collective_guard
from heterps.comm.job.thread_order import in_turn
from heterps.errors import StateError
from heterps.table.gradients import Gradients
from heterps.table.plan import Located, Plan, prepare_updates
from heterps.table.store import Store


class _Norm(Tensor):
    """The stand-in's gradient. `zero_grad(set_to_none=False)` zeroes it, which discards."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    ledger: "weakref.ref[Ledger]"

    def zero_(self) -> Tensor:
        if (ledger := self.ledger()) is not None and ledger.shown is self:
            ledger.discard()
        return super().zero_()


class Ledger:
    def __init__(self, comm: HeterComm) -> None:
        self.comm = comm
        self.lock = Lock()
        self.recording = Guard((self.lock,), brief=True)
        """For backward() and zero_grad(), which touch no row and so never wait for a save. That
        could deadlock: another rank's save may be behind DDP's collective, which waits for them."""
        self.guard = collective_guard([comm], [self.lock])
        """For all else."""
        self.discards = 0
        self.has_optimizer = False
        self.shown: Tensor | None = None
        self._norm: Tensor | None = None
        self._gradients: dict[Store, Gradients] = {}
        self._held: list[Located] = []
        self.targets: Sequence[Located] = ()
        """What `apply` will update, once `prepare` has returned."""
        self.module_numbers = itertools.count()
        self._samples: dict[int, dict[int, int]] = {}
        self._capturing = comm._backend.runtime.capturing
        self._captured = False  # A graph holds a backward, and so far no step.

    def _check_capture(self) -> None:
        if self._captured and not self._capturing():
            self._captured = False
            self._discard()
            raise StateError(
                "a CUDA graph holds backward() but no step(), so its replays cannot train the "
                "tables; capture the optimizer's step() in the same graph"
            )

    def record(self, plan: Plan, grad: Tensor) -> None:
        self._captured = self._capturing()
        self._fold_factor()
        store = plan.target.store
        if store not in self._gradients:
            self._gradients[store] = Gradients(store)
        self._gradients[store].record(plan, grad)
        self._hold(plan)

    def _hold(self, plan: Plan) -> None:
        if plan.target.store.layout.tally_width:
            self._held.append(plan.owned)
            plan.owned.hold()

    def count_samples(self, module: int, samples: int) -> None:
        """Lookups in one backward pass are of the same samples, such as positives and negatives."""
        passes, this = self._samples.setdefault(module, {}), torch._C._current_graph_task_id()
        passes[this] = max(passes.get(this, 0), samples)

    def _own_samples(self) -> int:
        """Of the modules that share these tables and were used, the one built first decides."""
        return sum(self._samples[min(self._samples)].values()) if self._samples else 0

    def _all_samples(self) -> int:
        return self._own_samples()

    def _fold_factor(self) -> None:
        """Comes before more gradients, since the factor applies to the earlier ones only."""
        if (factor := self._factor()) is not None:
            for gradients in self._gradients.values():
                gradients.scale(factor)
            self.shown = self._norm = None

    def expect_backward(self) -> None:
        """All ranks have begun a training forward."""

    def compact(self) -> None:
        """Lets go of the output gradients, keeping their sums."""
        self._compact(self._gradients)

    def _compact(self, recorded: dict[Store, Gradients]) -> None:
        if recorded:
            self._check_capture()
        for gradients in recorded.values():
            gradients.compact()

    def discard(self) -> None:
        with self.recording:
            self._discard()

    def _discard(self) -> None:
        self._gradients, self.targets = {}, ()
        self._samples.clear()
        while self._held:
            self._held.pop().release()
        self.shown = self._norm = None
        self.discards += 1
        self._captured = self._captured and not self._capturing()

    def norm(self) -> Tensor | None:
        return in_turn(self.guard, self._read_norm) if self._lacks_norm() else self.shown

    def _lacks_norm(self) -> bool:
        return self.shown is None and bool(self._gradients)

    def _read_norm(self) -> Tensor | None:
        if self._lacks_norm():
            self._check_capture()
            for store in self._gradients:
                store.check(updating=True)
            self._show_norm()
        return self.shown

    def agree_on(self, norm: Tensor) -> Tensor:
        """The largest of the ranks' norms, so that all clip alike."""
        return norm

    def _squares(self) -> Tensor:
        stores = [store for store in self.comm._stores if store in self._gradients]
        squares = torch.stack([self._gradients[store].sum_of_squares() for store in stores])
        return squares.sum(0, keepdim=True)

    @torch.inference_mode(False)
    def _show_norm(self) -> None:
        self._norm = self._squares().sqrt().float()
        self.shown = shown = self._norm.clone().as_subclass(_Norm)
        shown.ledger = weakref.ref(self)

    def _factor(self) -> Tensor | None:
        if self.shown is None or self._norm is None:
            return None
        # Clipping by a norm that is not finite gives NaN, which skips the step. Reading does not.
        only_read = isinstance(self.shown, _Norm) and self.shown._version == 0
        usable = (self._norm.isfinite() | (not only_read)) & (self._norm != 0)
        return torch.where(usable, self.shown / self._norm, 1.0)

    def prepare(self, skip: Tensor | None) -> Tensor | None:
        """Does all of a step that can fail. Returns the factor for `apply`."""
        self._check_capture()
        self.comm._fault.check()
        factor = self._factor()
        if skip is not None:
            usual = 1.0 if factor is None else factor
            factor = torch.where(skip.to(self.comm.device), torch.nan, usual).float()
        for store in self._gradients:
            store.check(updating=True)
        self.targets = [gradients.target(factor) for gradients in self._gradients.values()]
        prepare_updates(self.targets)
        return factor

    def apply(self, factor: Tensor | None) -> None:
        recorded, samples = self._gradients, self._all_samples()
        self._discard()
        self.comm._site.lock.note_step()
        for gradients in recorded.values():
            gradients.apply(factor, samples)
        if recorded:
            self._count_step(factor)

    def _count_step(self, factor: Tensor | None) -> None:
        for store in self.comm._stores:
            store.end_step(range(len(store.tables)), factor)
