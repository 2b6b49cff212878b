"""Which ranks share a node, which reach each other's memory, and so which way a key goes."""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from heterps.table.checks import whole_number


@dataclass(frozen=True)
class Path:
    """The ranks that a key visits on the way to its owner, the first and the last included."""

    ranks: tuple[int, ...]

    @property
    def relays(self) -> tuple[int, ...]:
        """The ranks between the first and the last."""
        return self.ranks[1:-1]


class Hop(NamedTuple):
    between_nodes: bool
    targets: list[int]
    """For each owner, the rank to which this one hands its keys. That may be itself."""


def distances(node: Iterable[int], links: Iterable[tuple[int, int]]) -> dict[int, dict[int, int]]:
    """For each rank of a node, the fewest links to each rank that it can reach."""
    near: dict[int, set[int]] = {rank: set() for rank in node}
    for a, b in links:
        if a in near and b in near:
            near[a].add(b)
            near[b].add(a)
    found: dict[int, dict[int, int]] = {}
    for start in near:
        found[start], edge, steps = {}, {start}, 0
        while edge:
            found[start] |= dict.fromkeys(edge, steps)
            edge, steps = set().union(*(near[r] for r in edge)) - found[start].keys(), steps + 1
    return found


class Topology:
    """The shape of a job, for `init` or a Communicator. All ranks must give the same one.

    Args:
        nodes: Each node's ranks, which together are those of the process group. Nodes may differ
            in size.
        links: The pairs of ranks within a node that have a fast link; by default, all. Any other
            pair goes through relays.
        near_card: The ranks that sit near a network card; by default, all. Any other sends and
            receives through one of its node that does.

    The three are kept as attributes, in sorted tuples, beside `world_size`.

    Example:
        >>> heterps.Topology([[0, 1], [2, 3]], near_card=[0, 2]).path(1, 3)
        Path(ranks=(1, 0, 2, 3))
    """

    def __init__(
        self,
        nodes: Iterable[Iterable[int]],
        *,
        links: Iterable[tuple[int, int]] | None = None,
        near_card: Iterable[int] | None = None,
    ) -> None:
        self.nodes = tuple(sorted(_ranks("nodes", node) for node in _listed("nodes", nodes)))
        self.world_size = sum(map(len, self.nodes))
        ranks = {rank for node in self.nodes for rank in node}
        if not (self.nodes and all(self.nodes)) or ranks != set(range(self.world_size)):
            raise ValueError(f"nodes={self.nodes} must hold each rank from 0 up exactly once")
        self.links = tuple(self._checked_links(links))
        self.near_card = _ranks("near_card", ranks if near_card is None else near_card)
        for node in self.nodes:
            if apart := set(node) - distances(node, self.links)[node[0]].keys():
                raise ValueError(f"links: none leads from rank {node[0]} to {min(apart)}; add one")
        if unknown := set(self.near_card) - ranks:
            raise ValueError(f"near_card holds {min(unknown)}, which is in no node")
        for node in self.nodes:
            if set(node).isdisjoint(self.near_card) and len(self.nodes) > 1:
                raise ValueError(f"near_card holds no rank of the node {list(node)}; add one")

    @functools.cached_property
    def _routes(self) -> "Routes":
        return Routes(self)

    def _checked_links(self, links: Iterable[tuple[int, int]] | None) -> list[tuple[int, int]]:
        possible = {pair for node in self.nodes for pair in itertools.combinations(node, 2)}
        if links is None:
            return sorted(possible)
        given = {_ranks("links", pair) for pair in _listed("links", links)}
        if wrong := given - possible:
            raise ValueError(f"links holds {min(wrong)}; give pairs of ranks that share a node")
        return sorted(possible & given)

    def path(self, source: int, owner: int) -> Path:
        """The way that a key takes from `source`, which was given it, to `owner`, which has it."""
        source = whole_number("source", source, 0, self.world_size - 1)
        owner = whole_number("owner", owner, 0, self.world_size - 1)
        return self._routes.path(source, owner)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Topology) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        parts = [repr([list(node) for node in self.nodes])]
        if len(self.links) < sum(len(node) * (len(node) - 1) // 2 for node in self.nodes):
            parts.append(f"links={list(self.links)}")
        if len(self.near_card) < self.world_size:
            parts.append(f"near_card={list(self.near_card)}")
        return f"Topology({', '.join(parts)})"


class Routes:
    """The routing tables that follow from a Topology."""

    def __init__(self, topology: Topology) -> None:
        self.nodes, self.world_size = topology.nodes, topology.world_size
        self.node_of = {rank: node for node in self.nodes for rank in node}
        self._cards = {node: sorted(set(node) & set(topology.near_card)) for node in self.nodes}
        self._distance: dict[int, dict[int, int]] = {}
        for node in self.nodes:
            self._distance |= distances(node, topology.links)

    def path(self, source: int, owner: int) -> Path:
        ranks = [source]
        for target in (self._exit(source, owner), self._entry(source, owner), owner):
            while ranks[-1] != target:
                ranks.append(self._towards(ranks[-1], target))
        return Path(tuple(ranks))

    def linked(self, a: int, b: int) -> bool:
        """Whether the two reach each other's memory directly."""
        return self._distance[a].get(b, 2) <= 1

    def _towards(self, rank: int, target: int) -> int:
        if rank == target or target not in self.node_of[rank]:
            return target
        left = self._distance[target]
        nearer = [r for r in self.node_of[rank] if left[r] < left[rank] and self.linked(rank, r)]
        return nearer[(rank + target) % len(nearer)]  # Spreads the load over equal relays.

    def _gateway(self, node: tuple[int, ...], place: int) -> int:
        """The rank that carries a node's network traffic for the owners at this place in theirs."""
        rank, cards = node[place % len(node)], self._cards[node]
        least = min(self._distance[rank][card] for card in cards)
        nearest = [card for card in cards if self._distance[rank][card] == least]
        return nearest[place % len(nearest)]

    def _exit(self, source: int, owner: int) -> int:
        """The last rank of the source's node that the owner's keys visit."""
        node, owners = self.node_of[source], self.node_of[owner]
        return owner if node == owners else self._gateway(node, owners.index(owner))

    def _entry(self, source: int, owner: int) -> int:
        """The first rank of the owner's node that the source's keys visit, if they cross."""
        node, owners = self.node_of[source], self.node_of[owner]
        return owner if node == owners else self._gateway(owners, owners.index(owner))

    @functools.cached_property
    def rails(self) -> list[tuple[int, ...]]:
        """The sets of ranks that exchange between nodes. Each rank is in one, perhaps alone."""
        rail = {rank: {rank} for rank in self.node_of}
        for place in range(max(map(len, self.nodes)) if len(self.nodes) > 1 else 0):
            joined = set().union(*(rail[self._gateway(node, place)] for node in self.nodes))
            rail |= dict.fromkeys(joined, joined)
        return sorted({tuple(sorted(ranks)) for ranks in rail.values()})

    def rail_of(self, rank: int) -> tuple[int, ...]:
        return next(rail for rail in self.rails if rank in rail)

    def outward_hops(self, rank: int) -> int:
        """How many of a rank's hops come before any key leaves its node."""
        return max(max(self._distance[peer].values()) for peer in self.node_of[rank])

    def hops(self, rank: int) -> list[Hop]:
        """A rank's part in every path. All ranks of a node have the same hops within it."""
        node, owners = self.node_of[rank], range(self.world_size)
        outward = [self._towards(rank, self._exit(rank, owner)) for owner in owners]
        hops = [Hop(False, outward)] * self.outward_hops(rank)
        if len(self.nodes) == 1:
            return hops
        if len(self.rail_of(rank)) > 1:
            # A key for another gateway never comes here, so its entry is never read.
            exits = [owner not in node and self._exit(rank, owner) == rank for owner in owners]
            hops.append(Hop(True, [self._entry(rank, o) if exits[o] else rank for o in owners]))
        inward = [self._towards(rank, owner) if owner in node else rank for owner in owners]
        farthest = max(self._distance[r][self._gateway(node, i)] for i, r in enumerate(node))
        return hops + [Hop(False, inward)] * farthest


def _listed(name: str, items: object) -> list[object]:
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise TypeError(f"{name}: {items!r} must be a list")
    return list(items)


def _ranks(name: str, ranks: object) -> tuple[int, ...]:
    return tuple(sorted(whole_number(name, rank, 0) for rank in _listed(name, ranks)))
