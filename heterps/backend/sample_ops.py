"""Drawing keys from a table. See csrc/common/sample_ops.h."""

from collections.abc import Callable

import torch
from torch import Tensor

from heterps.backend.launcher import Backend
from heterps.backend.operands import ANY_FORMAT, Arguments, ceil_div
from heterps.backend.structs import constant

_BIN_KEYS, SPARSE_RATIO = constant("kBinKeys"), constant("kSparseRatio")
_BATCH_DRAWS, _BATCH_ATTEMPTS = constant("kBatchDraws"), constant("kBatchAttempts")
_WARP = 32

# Draws by weight sum each bin, and ranks exchange those sums. Even draws need no list of bins.
_MOST_WEIGHED_BINS, _NO_LIMIT = 2**18, 2**62

# With more slots than this for each draw, a copy of the keys would take longer than it saves.
_COPY_SLOTS_A_DRAW, _LEAST_DRAWS = 256, 1024

_BLANK_POPULATION: Arguments = {"most_bins": _NO_LIMIT} | dict.fromkeys(
    ("all_rows", "most_uses", "power", "copy", "copy_room")
)
_BLANK_OP: Arguments = dict.fromkeys(
    ("seed", "seeds", "attempt_weights", "bin_weights", "draws", "own_weights")
)

AddUp = Callable[[Tensor], object]
"""Replaces a tensor by its sum over the ranks."""


class Sampler:
    """`count` draws for each of some streams, from one table of a group.

    Give it a `seed`, and then `draw_evenly` or `draw_by_weight`. On several ranks, `among_ranks`
    comes before the draw, and `pick_keys` after it.

    Attributes:
        keys, log_probabilities: The results, each [streams * count].
    """

    def __init__(self, backend: Backend, group: int, table: int, count: int, streams: int) -> None:
        self._backend, self._draws = backend, streams * count
        self._batches = streams * ceil_div(count, _BATCH_DRAWS)
        self._add_up: AddUp | None = None
        self.keys = backend.new_longs(self._draws)
        self.log_probabilities = backend.allocators[torch.float32](self._draws)
        self._population = _BLANK_POPULATION | {"group": group, "table": table}
        self._op = _BLANK_OP | {"population": self._population, "streams": streams, "count": count}
        self._op |= {"keys": self.keys, "log_probabilities": self.log_probabilities}

    def _launch(self, name: str, threads: int, op: Arguments | None = None) -> None:
        blocks = self._backend.resident_blocks(threads)
        self._backend.launch(name, ANY_FORMAT, blocks, op=op or self._op)

    def seed(self, seeds: int | Tensor) -> None:
        """A tensor has one for each stream."""
        self._op["seed" if isinstance(seeds, int) else "seeds"] = seeds

    def copy_keys_if_sparse(self, slots: int) -> None:
        """Saves the draws from reading mostly other tables' keys, or empty slots.

        It also copies the group's counts to the host's mirror.
        """
        room = min(_COPY_SLOTS_A_DRAW * max(self._draws, _LEAST_DRAWS), slots // SPARSE_RATIO)
        self._population |= {"copy": self._backend.longs(2 * room).zero_(), "copy_room": room}
        self._launch("copy_keys", slots, self._population)

    def most_uses(self, capacity: int) -> Tensor:
        """int64 [1]: the count of this rank's most used row."""
        most = self._backend.longs(1).zero_()
        self._launch("most_uses", capacity, {"population": self._population, "most": most})
        return most

    def among_ranks(self, all_rows: Tensor, add_up: AddUp) -> tuple[Tensor, Tensor]:
        """The draw will then pick no keys, but fill the two results.

        Those are each draw's offset in its bin, and the weight of this rank's keys there.
        """
        draws, own = self._backend.new_longs(self._draws, 2), self._backend.longs(self._draws)
        self._population["all_rows"], self._add_up = all_rows, add_up
        self._op |= {"draws": draws, "own_weights": own}
        return draws[:, 1], own

    def draw_evenly(self) -> None:
        if self._add_up is not None:
            attempts = self._batches * _BATCH_ATTEMPTS
            weights = self._op["attempt_weights"] = self.keys.new_empty(attempts, dtype=torch.uint8)
            self._launch("weigh_attempts", attempts)
            self._add_up(weights)
        self._backend.launch("draw_evenly", ANY_FORMAT, self._batches, op=self._op)

    def draw_by_weight(self, power: float, most_uses: Tensor, capacity: int, bound: int) -> None:
        """This rank has room for `capacity` rows, and all ranks together have at most `bound`."""
        bins = min(bound // _BIN_KEYS + 2, _MOST_WEIGHED_BINS)
        self._population |= {"most_uses": most_uses, "power": power, "most_bins": bins}
        weights = self._op["bin_weights"] = self._backend.longs(bins).zero_()
        self._launch("weigh_rows", capacity)
        if self._add_up is not None:
            self._add_up(weights)
        self._op["bin_weights"] = weights.cumsum(0)
        self._launch("draw_by_weight", _WARP * self._draws)

    def pick_keys(self) -> None:
        """Once the offsets count from this rank's first key in each bin."""
        self._launch("pick_keys", _WARP * self._draws)
