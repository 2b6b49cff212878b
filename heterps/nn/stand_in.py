"""The parameter through which torch sees a HeterComm's gradients."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor

from heterps.comm.heter_comm import HeterComm
from heterps.nn.ledger import Ledger
from heterps.nn.spread_ledger import SpreadLedger


class StandIn(torch.nn.Parameter):
    """Stands for a HeterComm's tables among a model's parameters. Its value means nothing."""

    ledger: Ledger

    @staticmethod
    def of(comm: HeterComm) -> "StandIn":
        # It must not require gradients: DDP would wait for them.
        stand_in = StandIn(comm._backend.floats(1).zero_(), requires_grad=False)
        exchange = comm._exchange
        stand_in.ledger = Ledger(comm) if exchange is None else SpreadLedger(comm, exchange)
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
