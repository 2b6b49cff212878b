"""The gradients that backward has recorded for one HeterComm, and their stand-in parameter.

GradScaler, `zero_grad()` and torch's clipping see only `.grad`. The stand-in's gradient is the L2
norm of the recorded gradients, worked out when it is first read. So it is not finite exactly when
they are not, and whatever it is multiplied by, they are multiplied by when applied.
"""

import copy
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor

from heterps.comm.heter_comm import HeterComm
from heterps.errors import StateError
from heterps.table.gradients import Gradients
from heterps.table.plan import Plan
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
        self.discards = 0
        self.has_optimizer = False
        self.shown: Tensor | None = None
        self._norm: Tensor | None = None
        self._gradients: dict[Store, Gradients] = {}
        self._capturing = comm._backend.runtime.capturing
        self._captured = False  # A graph holds a backward, and so far no step.

    def _check_capture(self) -> None:
        if self._captured and not self._capturing():
            self._captured = False
            self.discard()
            raise StateError(
                "a CUDA graph holds backward() but no step(), so its replays cannot train the "
                "tables; capture the optimizer's step() in the same graph"
            )

    def record(self, plan: Plan, grad: Tensor) -> None:
        self._captured = self._capturing()
        if (factor := self._factor()) is not None:  # It applies to the earlier gradients only.
            for gradients in self._gradients.values():
                gradients.scale(factor)
            self.shown = self._norm = None
        store = plan.target.store
        if store not in self._gradients:
            self._gradients[store] = Gradients(store)
        self._gradients[store].record(plan, grad)

    def compact(self) -> None:
        """Lets go of the output gradients, keeping their sums."""
        if self._gradients:
            self._check_capture()
        for gradients in self._gradients.values():
            gradients.compact()

    def discard(self) -> None:
        self._gradients = {}
        self.shown = self._norm = None
        self.discards += 1
        self._captured = self._captured and not self._capturing()

    def norm(self) -> Tensor | None:
        if self.shown is None and self._gradients:
            self._show_norm()
        return self.shown

    @torch.inference_mode(False)
    def _show_norm(self) -> None:
        self._check_capture()
        stores = [store for store in self.comm._stores if store in self._gradients]
        for store in stores:
            store.check()
        squares = torch.stack([self._gradients[store].sum_of_squares() for store in stores])
        self._norm = squares.sum(0, keepdim=True).sqrt().float()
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
        for store, gradients in self._gradients.items():
            store.check()
            gradients.prepare(factor)
        return factor

    def apply(self, factor: Tensor | None) -> None:
        recorded = self._gradients
        self.discard()
        for gradients in recorded.values():
            gradients.apply(factor)
        for store in self.comm._stores if recorded else ():
            store.settle(range(len(store.tables)), factor)


class StandIn(torch.nn.Parameter):
    """Stands for a HeterComm's tables among a model's parameters. Its value means nothing."""

    ledger: Ledger

    @staticmethod
    def of(comm: HeterComm) -> "StandIn":
        # It must not require gradients: DDP would wait for them.
        stand_in = StandIn(comm._backend.floats(1).zero_(), requires_grad=False)
        stand_in.ledger = Ledger(comm)
        return stand_in

    @property
    def grad(self) -> Tensor | None:
        return self.ledger.norm()

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is None:
            if self.ledger.shown is not None and not self.ledger.has_optimizer:
                warnings.warn(
                    f"the tables {list(self.ledger.comm._shards)} are not being trained; "
                    "step heterps.Optimizer(model, dense=your_optimizer), or freeze them",
                    RuntimeWarning,
                    stacklevel=2,
                )
            self.ledger.discard()
        elif self.ledger.norm() is not None:
            self.ledger.shown = value

    def requires_grad_(self, requires_grad: bool = True) -> "StandIn":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "StandIn":
        return StandIn.of(copy.deepcopy(self.ledger.comm, memo))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return StandIn.of, (self.ledger.comm,)
