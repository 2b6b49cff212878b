"""The way that one call's keys took to their owners. Values come back and gradients go by it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from heterps.backend import Backend
from heterps.backend.operands import Absent, Distinct, KeyList, Rows, Segments, Source
from heterps.comm.exchange.link import Crossing, Terms, Writer
from heterps.table.plan import Located, Plan
from heterps.table.store import Store


class Leg(NamedTuple):
    """One hop, and what this rank made of the keys that it received there."""

    crossing: Crossing
    sent: list[KeyList]
    distinct: list[Distinct]
    segments: list[Segments]


def summing(backend: Backend, terms: Terms) -> Writer:
    return lambda slots, to: backend.reduce_into(*terms, slots, to)


def copying(backend: Backend, keys: KeyList, rows: Tensor) -> Writer:
    return lambda slots, to: backend.accumulate(keys, rows, slots, None, to)


def last_terms(keys: KeyList, segments: Segments) -> Segments:
    """Segments that keep only each key's last occurrence. Waits for the device."""
    count = keys.size()
    cells = segments.cells[segments.starts[1 : count + 1].long() - 1]
    starts = segments.starts.new_ones(count + 1).cumsum(0).int() - 1
    pieces = None if segments.pieces is None else segments.pieces.new_zeros(4)
    return Segments(count, starts, cells, None, segments.aligned, pieces)


class Trip:
    def __init__(self, number: int, stores: Sequence[Store], legs: Sequence[Leg]) -> None:
        self.number, self.stores, self._legs = number, stores, legs
        self.targets = [Located(s, d.list) for s, d in zip(stores, legs[-1].distinct, strict=True)]
        """The keys that this rank owns."""

    def bring_back(self, found: Sequence[Rows], absent: Absent) -> list[Source]:
        """From the targets' rows, the vectors of the keys that this rank set out with."""
        sources = [Source(rows, None, absent) for rows in found]
        for leg in reversed(self._legs):
            asked = [
                s._replace(restore=d.restore) for s, d in zip(sources, leg.distinct, strict=True)
            ]
            answers = zip(
                found, leg.sent, leg.crossing.slots, leg.crossing.return_rows(asked), strict=True
            )
            sources = [
                Source(rows._replace(keys=keys, numbers=slots), None, copies=vectors)
                for rows, keys, slots, vectors in answers
            ]
        return sources

    @contextlib.contextmanager
    def _carry(
        self,
        writers: Sequence[Writer],
        choose: Callable[[KeyList, Segments], Segments],
        exact: bool,
    ) -> Iterator[list[Terms]]:
        for leg in self._legs:
            groups = [
                (distinct.list, choose(distinct.list, segments))
                for distinct, segments in zip(leg.distinct, leg.segments, strict=True)
            ]
            arrived = leg.crossing.send_rows(writers, groups, exact)
            writers = [summing(self.stores[0].backend, terms) for terms in arrived]
        yield arrived
        for leg in self._legs:
            leg.crossing.release()

    def carry_sums(
        self, writers: Sequence[Writer], scale: float, take: Callable[[Plan, Tensor], None]
    ) -> None:
        """Sums gradients at each hop, in order of rank. `take` must use its matrix at once."""
        with self._carry(writers, lambda _, segments: segments, exact=False) as arrived:
            for target, (_, segments, matrix) in zip(self.targets, arrived, strict=True):
                if scale != 1:
                    scales = target.store.backend.floats(segments.count).fill_(scale)
                    segments = dataclasses.replace(segments, scales=scales)
                take(Plan(target, segments), matrix)

    def carry_values(self, write: Writer) -> Tensor:
        """One row for each target of the only store, as one of the ranks gave it."""
        with self._carry([write], last_terms, exact=True) as (terms,):
            return self.stores[0].backend.reduce(*terms, self.stores[0].format.dim)
