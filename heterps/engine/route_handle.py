"""The way that a call's keys took to their owners. Rows come back by it, and gradients follow."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from heterps.backend import Backend, push_ops
from heterps.backend.operands import Absent, KeyList, Located, RowFormat, Segments, Source, Unique
from heterps.comm.exchange.capacities import Sizing
from heterps.comm.exchange.key_transfer import KeyTransfer
from heterps.comm.exchange.link import Channel, LinkHandle, Terms, Writer
from heterps.table.group import OwnedKeys, TableGroup

_CLICKS, _FLAG = RowFormat(2, "Float64"), RowFormat(1)


class Payload(NamedTuple):
    """A row for each of a table group's unique keys: the sum of its segment's rows of `matrix`."""

    keys: KeyList
    segments: Segments | None
    """None if the matrix has just one row for each key, in order."""
    matrix: Tensor
    counts: Tensor | None = None
    """[keys, the layout's counts_width]. With none, each entry of a segment is one occurrence."""

    def key_counts(self, group: TableGroup) -> Tensor | None:
        if self.counts is None and self.segments is not None and group.layout.counts_width:
            return self.segments.starts.diff().float()[:, None]
        return self.counts

    def writer(self, backend: Backend) -> Writer:
        keys, segments, matrix, _ = self
        if segments is None:
            return lambda slots, to: push_ops.accumulate(backend, keys, matrix, slots, None, to)
        return functools.partial(push_ops.reduce_into, backend, keys, segments, matrix)


class RoutedHop(NamedTuple):
    """One hop of a route, and what this rank made of the keys that it received there."""

    link: LinkHandle
    sent: list[KeyList]
    unique: list[Unique]
    segments: list[Segments]


def _row_channels(groups: Sequence[TableGroup]) -> list[Channel]:
    return [Channel(at, group.format.dim) for at, group in enumerate(groups)]


def push_channels(groups: Sequence[TableGroup]) -> list[Channel]:
    """Each group's gradients, and then the per-key counts of those that need them."""
    widths = enumerate(group.layout.counts_width for group in groups)
    return _row_channels(groups) + [Channel(at, dim, counts=True) for at, dim in widths if dim]


def _last_terms(keys: KeyList, segments: Segments) -> Segments:
    """Segments that keep only each key's last occurrence. Waits for the device."""
    count = keys.size()
    cells = segments.cells[segments.starts[1 : count + 1].long() - 1]
    starts = segments.starts.new_ones(count + 1).cumsum(0).int() - 1
    return Segments(count, starts, cells, None, segments.aligned)


class Pause(NamedTuple):
    """A route that has been taken as far as the network."""

    sizing: Sizing
    transfer: KeyTransfer | None
    """None on a rank that reaches the network through others."""


@dataclasses.dataclass(slots=True)
class RouteHandle:
    number: int
    """The same on all ranks."""
    hops: list[RoutedHop]
    targets: list[OwnedKeys]
    """For each table group, the keys that this rank owns, or during a `pause` those that it has."""
    pause: Pause | None = None

    @property
    def groups(self) -> list[TableGroup]:
        return [target.group for target in self.targets]

    def return_rows(self, found: Sequence[Located], absent: Absent) -> list[Source]:
        """From the targets' rows, where to read the keys that this rank set out with."""
        channels, sources = _row_channels(self.groups), [Source(f, None, absent) for f in found]
        for at, group in enumerate(self.groups):
            if group.layout.counts_clicks:
                channels.append(Channel(at, _CLICKS.dim, counts=True))
                sources.append(Source(found[at]._replace(format=_CLICKS)))
        for hop in reversed(self.hops):
            asked = [
                source._replace(inverse=hop.unique[channel.group].inverse)
                for channel, source in zip(channels, sources, strict=True)
            ]
            for at, vectors in enumerate(hop.link.return_rows(channels, asked)):
                keys, slots = hop.sent[channels[at].group], hop.link.slots[channels[at].group]
                located = sources[at].located._replace(list=keys, rows=slots)
                sources[at] = Source(located, copies=vectors)
        for channel, clicks in zip(channels[len(found) :], sources[len(found) :], strict=True):
            sources[channel.group] = sources[channel.group]._replace(click_copies=clicks.copies)
        return sources[: len(found)]

    def return_found(self, found: Located) -> Source:
        """For the only group. As `return_rows`, but a copy is one float: 1 for a row, else 0."""
        if not self.hops:
            return Source(found)
        ones = found.rows.new_ones(1, 1, dtype=torch.float32)
        source = Source(found._replace(format=_FLAG, rows=found.rows.clamp(max=0)), copies=ones)
        for hop in reversed(self.hops):
            asked = source._replace(inverse=hop.unique[0].inverse)
            (flags,) = hop.link.return_rows([Channel(0, _FLAG.dim)], [asked])
            located = source.located._replace(list=hop.sent[0], rows=hop.link.slots[0])
            source = Source(located, copies=flags)
        return source

    def _send(
        self, backend: Backend, channels: list[Channel], rows: list[Payload], sums: bool
    ) -> list[Terms]:
        """Each hop adds up a key's rows in order of rank, or else keeps the last, uncompressed."""
        for hop in self.hops:
            segmented = [
                (unique.list, segments if sums else _last_terms(unique.list, segments))
                for unique, segments in zip(hop.unique, hop.segments, strict=True)
            ]
            writers = [payload.writer(backend) for payload in rows]
            arrived = hop.link.send_rows(channels, writers, segmented, exact=not sums)
            rows = [Payload(*terms) for terms in arrived]
        return arrived

    def send_gradients(
        self,
        backend: Backend,
        payloads: Sequence[Payload],
        scale: float,
        take: Callable[[OwnedKeys, Payload], None],
    ) -> None:
        """Gives `take` each target's gradients from all ranks. It must use their matrix at once."""
        if self.hops:
            groups = self.groups
            channels, rows = push_channels(groups), list(payloads)
            for channel in channels[len(groups) :]:
                counts = payloads[channel.group].key_counts(groups[channel.group])
                assert counts is not None
                rows.append(Payload(payloads[channel.group].keys, None, counts))
            arrived = self._send(backend, channels, rows, sums=True)
            totals = {
                channel.group: push_ops.reduce(backend, *terms, channel.dim)
                for channel, terms in zip(channels, arrived, strict=True)
                if channel.counts
            }
            payloads = [
                Payload(
                    keys, dataclasses.replace(segments, common_scale=scale), sums, totals.get(at)
                )
                for at, (keys, segments, sums) in enumerate(arrived[: len(groups)])
            ]
        for target, payload in zip(self.targets, payloads, strict=True):
            take(target, payload)
        self.release()

    def send_values(self, keys: KeyList, sources: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """For the only group. Key i has the row values[sources[i]], here and in the result."""
        if not self.hops:
            return sources, values
        group, own = self.targets[0].group, values[sources[: keys.size()].long()]
        (terms,) = self._send(
            group.backend, _row_channels([group]), [Payload(keys, None, own)], sums=False
        )
        values = push_ops.reduce(group.backend, *terms, group.format.dim)
        self.release()
        return torch.arange(len(values), dtype=torch.int32, device=values.device), values

    def release(self) -> None:
        """Once all ranks are past it, none still reads what came before, so the links are free."""
        for hop in self.hops:
            hop.link.release()
