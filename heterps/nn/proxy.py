"""The parameter through which torch sees a HeterComm's gradients."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor

from heterps.comm.heter_comm import HeterComm
from heterps.engine.accumulator import GradientAccumulator
from heterps.engine.engine import engine_of


class ProxyParameter(torch.nn.Parameter):
    """Stands for a HeterComm's tables among a model's parameters. Its value means nothing."""

    comm: HeterComm
    accumulator: GradientAccumulator

    @staticmethod
    def of(comm: HeterComm) -> "ProxyParameter":
        # It must not require gradients: DDP would wait for them.
        proxy = ProxyParameter(engine_of(comm).backend.floats(1).zero_(), requires_grad=False)
        proxy.comm, proxy.accumulator = comm, GradientAccumulator(engine_of(comm))
        return proxy

    @property
    def grad(self) -> Tensor | None:
        return self.accumulator.norm()

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is None:
            if self.accumulator.shown is not None and not self.accumulator.has_optimizer:
                warnings.warn(
                    f"the tables {list(self.accumulator.engine.shards)} are not being trained; "
                    "step heterps.Optimizer(model, dense=your_optimizer), or freeze them",
                    RuntimeWarning,
                    stacklevel=2,
                )
            self.accumulator.discard()
        elif self.accumulator.norm() is not None:
            self.accumulator.shown = value

    def requires_grad_(self, requires_grad: bool = True) -> "ProxyParameter":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "ProxyParameter":
        return ProxyParameter.of(copy.deepcopy(self.comm, memo))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return ProxyParameter.of, (self.comm,)
