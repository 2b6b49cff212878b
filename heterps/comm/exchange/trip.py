"""The way that one call's keys took to their owners. Values come back and gradients go by it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from heterps.backend import Backend
from heterps.backend.operands import Absent, Distinct, KeyList, RowFormat, Rows, Segments, Source
from heterps.comm.exchange.link import Channel, LinkHandle, Terms, Writer
from heterps.table.gradients import Sums
from heterps.table.plan import Located, Plan
from heterps.table.store import Store

_CLICKS = RowFormat(2, "Float64")


class Leg(NamedTuple):
    """One hop, and what this rank made of the keys that it received there."""

    crossing: LinkHandle
    sent: list[KeyList]
    distinct: list[Distinct]
    segments: list[Segments]


def summing(backend: Backend, terms: Terms) -> Writer:
    return lambda slots, to: backend.reduce_into(*terms, slots, to)


def copying(backend: Backend, keys: KeyList, rows: Tensor) -> Writer:
    return lambda slots, to: backend.accumulate(keys, rows, slots, None, to)


def _row_lanes(stores: Sequence[Store]) -> list[Channel]:
    return [Channel(at, store.format.dim) for at, store in enumerate(stores)]


def push_lanes(stores: Sequence[Store]) -> list[Channel]:
    """Each store's gradients, and then the tallies of those that need them."""
    widths = enumerate(store.layout.tally_width for store in stores)
    return _row_lanes(stores) + [Channel(at, width, counts=True) for at, width in widths if width]


class Cargo(NamedTuple):
    """What a rank pushes to one store."""

    grads: Writer = lambda slots, to: None
    tallies: Writer = lambda slots, to: None

    @staticmethod
    def of(plan: Plan, grad: Tensor) -> "Cargo":
        write = summing(plan.target.store.backend, Terms(plan.target.keys, plan.segments, grad))
        return Cargo._with_tallies(write, plan.target, plan.tally_sums())

    @staticmethod
    def of_sums(sums: Sums) -> "Cargo":
        write = copying(sums.target.store.backend, sums.target.keys, sums.values)
        return Cargo._with_tallies(write, sums.target, sums.tallies)

    @staticmethod
    def _with_tallies(grads: Writer, target: Located, tallies: Tensor | None) -> "Cargo":
        if tallies is None:
            return Cargo(grads)
        return Cargo(grads, copying(target.store.backend, target.keys, tallies))


def last_terms(keys: KeyList, segments: Segments) -> Segments:
    """Segments that keep only each key's last occurrence. Waits for the device."""
    count = keys.size()
    cells = segments.cells[segments.starts[1 : count + 1].long() - 1]
    starts = segments.starts.new_ones(count + 1).cumsum(0).int() - 1
    return Segments(count, starts, cells, None, segments.aligned)


class Trip:
    def __init__(self, number: int, stores: Sequence[Store], legs: Sequence[Leg]) -> None:
        self.number, self.stores, self._legs = number, stores, legs
        self.targets = [Located(s, d.list) for s, d in zip(stores, legs[-1].distinct, strict=True)]
        """The keys that this rank owns."""

    def bring_back(self, found: Sequence[Rows], absent: Absent) -> list[Source]:
        """From the targets' rows, the vectors of the keys that this rank set out with."""
        lanes, sources = _row_lanes(self.stores), [Source(rows, None, absent) for rows in found]
        for at, store in enumerate(self.stores):
            if store.layout.counts_clicks:
                lanes.append(Channel(at, _CLICKS.dim, counts=True))
                sources.append(Source(found[at]._replace(format=_CLICKS), None))
        for leg in reversed(self._legs):
            asked = [
                source._replace(restore=leg.distinct[lane.group].restore)
                for lane, source in zip(lanes, sources, strict=True)
            ]
            answers = leg.crossing.return_rows(lanes, asked)
            for at, (lane, vectors) in enumerate(zip(lanes, answers, strict=True)):
                keys, slots = leg.sent[lane.group], leg.crossing.slots[lane.group]
                rows = sources[at].rows._replace(keys=keys, numbers=slots)
                sources[at] = Source(rows, None, copies=vectors)
        for lane, clicks in zip(lanes, sources, strict=True):
            if lane.counts:
                sources[lane.group] = sources[lane.group]._replace(click_copies=clicks.copies)
        return sources[: len(found)]

    @contextlib.contextmanager
    def _carry(
        self,
        lanes: Sequence[Channel],
        writers: Sequence[Writer],
        choose: Callable[[KeyList, Segments], Segments],
        exact: bool,
    ) -> Iterator[list[Terms]]:
        for leg in self._legs:
            groups = [
                (distinct.list, choose(distinct.list, segments))
                for distinct, segments in zip(leg.distinct, leg.segments, strict=True)
            ]
            arrived = leg.crossing.send_rows(lanes, writers, groups, exact)
            writers = [summing(self.stores[0].backend, terms) for terms in arrived]
        yield arrived
        self.release()

    def release(self) -> None:
        """Once all ranks are past it, none still reads what came before, so the links are free."""
        for leg in self._legs:
            leg.crossing.release()

    def carry_sums(
        self, cargoes: Sequence[Cargo], scale: float, take: Callable[[Plan, Tensor], None]
    ) -> None:
        """Sums gradients at each hop, in order of rank. `take` must use its matrix at once."""
        lanes, backend = push_lanes(self.stores), self.stores[0].backend
        writers = [cargoes[lane.group][lane.counts] for lane in lanes]
        with self._carry(lanes, writers, lambda _, segments: segments, exact=False) as arrived:
            tallies = {
                lane.group: backend.reduce(*terms, lane.dim)
                for lane, terms in zip(lanes, arrived, strict=True)
                if lane.counts
            }
            for at, target in enumerate(self.targets):
                _, segments, matrix = arrived[at]
                segments = dataclasses.replace(segments, common_scale=scale)
                take(Plan(target, segments, tallies.get(at)), matrix)

    def carry_values(self, write: Writer) -> Tensor:
        """One row for each target of the only store, as one of the ranks gave it."""
        with self._carry(_row_lanes(self.stores), [write], last_terms, exact=True) as (terms,):
            return self.stores[0].backend.reduce(*terms, self.stores[0].format.dim)
