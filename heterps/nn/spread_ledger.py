"""The ledger of tables that are spread over ranks.

A rank's recorded gradients stay with it until `step()`, or until their norm is read. Then they go
to their owners, and from there on the ledger is that of one process.
"""

import contextlib
import functools

import torch
from torch import Tensor

from heterps.backend.operands import KeyList
from heterps.comm.exchange.exchange import Exchange
from heterps.comm.exchange.pull import SpreadPlan
from heterps.comm.exchange.trip import Cargo, Trip
from heterps.comm.heter_comm import HeterComm
from heterps.comm.job.thread_order import in_turn
from heterps.errors import PeerError
from heterps.nn.ledger import Ledger
from heterps.table.gradients import Gradients
from heterps.table.plan import Plan, prepare_updates
from heterps.table.store import Store

_STEP = "step(), or a read of the tables' .grad"

# What a rank has to send, if it is not the gradient of one trip.
_NOTHING, _SUMS = 0, -1


class SpreadLedger(Ledger):
    def __init__(self, comm: HeterComm, exchange: Exchange) -> None:
        super().__init__(comm)
        self._exchange = exchange
        self._unsent: dict[Store, Gradients] = {}
        # A rank that skips backward must still take part, so forward sets this too.
        self._expecting = False
        self._collections = 0  # Since the owners' sums were last discarded.
        self._direct: Trip | None = None
        self._hashed = (-1, 0)
        self._agreed_samples = 0

    def record(self, plan: Plan, grad: Tensor) -> None:
        self._captured, self._expecting = self._capturing(), True
        store = plan.target.store
        self._unsent.setdefault(store, Gradients(store)).record(plan, grad)
        self._hold(plan)

    def _all_samples(self) -> int:
        return self._agreed_samples

    def expect_backward(self) -> None:
        self._expecting = True

    def compact(self) -> None:
        self._compact(self._unsent)

    def _discard(self) -> None:
        super()._discard()
        self._unsent, self._collections, self._direct = {}, 0, None

    def _lacks_norm(self) -> bool:
        return self._expecting

    def _read_norm(self) -> Tensor | None:
        if self._lacks_norm():
            with torch.inference_mode(False), torch.no_grad():
                self._collect(stepping=False, plain=False)
        return self.shown

    def _squares(self) -> Tensor:
        return self._exchange.gather(super()._squares()[0]).sum(0, keepdim=True)

    def agree_on(self, norm: Tensor) -> Tensor:
        return in_turn(self.guard, self._largest, norm)

    def _largest(self, norm: Tensor) -> Tensor:
        with self._exchange.together("clip_grad_norm_()"):
            own = norm.to(self.comm.device)
        with self._exchange.moving("clip_grad_norm_()"):
            return self._exchange.gather(own).max().to(norm)

    def prepare(self, skip: Tensor | None) -> Tensor | None:
        self._collect(stepping=True, plain=skip is None)
        if not self._gradients:
            self.targets = self._direct.targets if self._direct else ()
            return None
        with self._exchange.together("step()"):  # A table may fail to grow.
            return super().prepare(skip)

    def apply(self, factor: Tensor | None) -> None:
        trip, unsent = self._direct, self._unsent
        self._expecting = False
        super().apply(factor)
        if trip is None:
            return

        update = functools.partial(Plan.push, samples=self._agreed_samples)
        with self._exchange.moving("step()"):
            trip.carry_sums(self._cargoes(trip, unsent), self._share, update)
            self._count_step(None)

    @property
    def _share(self) -> float:
        return 1 / self._exchange.communicator.world_size

    def _collect(self, stepping: bool, plain: bool) -> None:
        """Ranks that step serve those that only read the norm, and then wait for them to step."""
        while True:
            with self._exchange.together(_STEP) as call:
                trip = self._check_unsent()
                held = trip.number if trip else _SUMS if self._unsent else _NOTHING
                own = self._collections, self._rates(), self._own_samples()
                call.values = (held, stepping, plain, *own)
            *agreed, samples = zip(*call.answers, strict=True)
            helds, steppings, plains, collections, rates = map(set, agreed)
            self._agreed_samples = sum(samples)
            if len(collections) > 1:
                raise PeerError(
                    "the ranks are out of step: only some of them have called zero_grad() since "
                    "the tables' gradients were read; call it on all"
                )
            if len(rates) > 1 and all(steppings):
                raise PeerError(
                    "the ranks differ in the tables' learning rates; step the scheduler alike on "
                    "all, with a metric that is the same on all"
                )
            trip = trip if len(helds) == 1 else None
            # With nothing between backward and step, the sums need not be written out.
            self._direct = trip if all(plains) and not self._gradients else None
            with self._exchange.moving(_STEP):
                if helds != {_NOTHING} and self._direct is None:
                    self._send(trip)
                if self._gradients and self.shown is None and not all(steppings):
                    self._show_norm()
            self._expecting = self._expecting and not self._gradients
            if all(steppings) or not stepping:
                return

    def _rates(self) -> int:
        """A digest. Numbers hash alike in every process."""
        comm = self.comm
        if self._hashed[0] != comm._rule_changes:
            self._hashed = comm._rule_changes, hash(tuple(comm._rule(t).lr for t in comm._shards))
        return self._hashed[1]

    def _check_unsent(self) -> Trip | None:
        """Does all that can fail. Returns the trip, if the gradients are those of just one."""
        self._check_capture()
        for store in self.comm._stores:
            store.check(updating=True)
        plans = [gradients.only_plan() for gradients in self._unsent.values()]
        trips = {plan.trip if isinstance(plan, SpreadPlan) else None for plan in plans}
        trip = trips.pop() if len(trips) == 1 else None
        prepare_updates(trip.targets if trip else ())
        return trip

    def _cargoes(self, trip: Trip, unsent: dict[Store, Gradients]) -> list[Cargo]:
        return [Cargo.of(*unsent[store].first()) for store in trip.stores]

    def _send(self, trip: Trip | None) -> None:
        """Adds every rank's gradients to their owners' sums, by the trip if all have that one."""
        unsent, self._unsent = self._unsent, {}
        self._fold_factor()
        self._collections += 1
        cargoes = self._cargoes(trip, unsent) if trip else []
        if trip is None:
            summed = [self._summed(unsent.get(store)) for store in self.comm._stores]
            lists, cargoes = [keys for keys, _ in summed], [cargo for _, cargo in summed]
            with contextlib.ExitStack() as grouping:
                trip = self._exchange.route(self.comm._stores[:], lists, grouping)

        def add(plan: Plan, terms: Tensor) -> None:
            owned = self._gradients.setdefault(plan.target.store, Gradients(plan.target.store))
            owned.record(plan, terms)
            owned.compact()
            self._hold(plan)

        trip.carry_sums(cargoes, self._share, add)

    def _summed(self, gradients: Gradients | None) -> tuple[KeyList, Cargo]:
        backend = self.comm._backend
        if gradients is None:
            return KeyList(backend.longs(0), backend.ints(0), 0), Cargo()
        sums = gradients.sums()
        return sums.target.keys, Cargo.of_sums(sums)
