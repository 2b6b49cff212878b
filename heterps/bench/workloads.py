"""The step workloads: their tables, and the keys that their batches draw."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from heterps import TableConfig, rules
from heterps.backend.operands import ELEMENTS, torch_name

# MLPerf DLRM-DCNv2's tables, capped at 5,000,000 rows, and its bag lengths.
# fmt: off
DLRM_ROWS = (
    5000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 5000000, 3067956, 405282, 10,
    2209, 11938, 155, 4, 976, 14, 5000000, 5000000, 5000000, 590152, 12973, 108, 36,
)
_DLRM_BAGS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
# fmt: on
EXPONENT = 1.05

DTYPES = {torch_name(dtype): dtype for dtype in ELEMENTS}
"""Those that kernels take, by the names that options give them."""


def scramble(numbers: Tensor) -> Tensor:
    """Spreads row numbers over 64 bits. Each step is one to one."""
    keys = numbers * 0x2545F4914F6CDD1D
    return (keys ^ ((keys >> 32) & 0xFFFFFFFF)) * 0x369DEA0F31A53F85


@dataclass(frozen=True)
class Workload:
    name: str
    rows: tuple[int, ...]
    """Of each table. With one table, all features look it up."""
    bag_lengths: tuple[int, ...]
    """Of each feature."""
    batch: int
    dim: int
    pooled: bool = True
    uniform: bool = False
    ragged: bool = False
    """A feature's bags have every length from 0 to twice its own."""
    rule: rules.SGD | rules.RowWiseAdagrad | rules.Adam = dataclasses.field(
        default_factory=rules.RowWiseAdagrad
    )

    def scaled(self, scale: float) -> "Workload":
        if scale == 1:
            return self
        rows = tuple(max(round(count * scale), 1) for count in self.rows)
        batch = max(round(self.batch * scale), 1)
        return dataclasses.replace(self, rows=rows, batch=batch)

    @property
    def features(self) -> list[str]:
        return [f"f{number}" for number in range(len(self.bag_lengths))]

    def table_rows(self, table: int) -> range:
        """The rows of all the tables are numbered in one sequence."""
        return range(sum(self.rows[:table]), sum(self.rows[: table + 1]))

    def most_rows(self, table: int) -> int:
        """A `max_rows` that the table has reached, unless one batch has more keys for it."""
        return max(self.rows[table], self.batch * self.bag_lengths[table])

    def table_configs(self, with_policy: bool = False) -> list[TableConfig]:
        """`with_policy` tables admit a key at its second sighting, and evict at `most_rows`."""
        tables = len(self.rows)
        return [
            TableConfig(
                f"t{t}",
                self.dim,
                features=self.features[t::tables],
                rule=self.rule,
                admit_after=2 if with_policy else 1,
                max_rows=self.most_rows(t) if with_policy else None,
            )
            for t in range(tables)
        ]

    def lengths(self, device: torch.device) -> Tensor:
        each = torch.tensor(self.bag_lengths, dtype=torch.int32, device=device)
        lengths = each[:, None].repeat(1, self.batch)
        if self.ragged:  # Pairs of bags give and take, so that the count of keys stays.
            pairs, generator = self.batch // 2, torch.Generator().manual_seed(0)
            shares = torch.rand(len(each), pairs, generator=generator, device="cpu").to(device)
            moved = (shares * (2 * each[:, None] + 1)).int() - each[:, None]
            lengths[:, :pairs] += moved
            lengths[:, pairs : 2 * pairs] -= moved
        return lengths.view(-1)

    def offsets(self, device: torch.device) -> Tensor:
        """Where each bag starts, and where the last one ends."""
        return torch.nn.functional.pad(self.lengths(device).cumsum(0), (1, 0))

    def weights(self, generator: torch.Generator) -> Tensor:
        """The first vectors of all the tables' rows."""
        weights = torch.empty(sum(self.rows), self.dim, device=generator.device)
        return weights.uniform_(-0.1, 0.1, generator=generator)

    def tables_of_keys(self, device: torch.device) -> Tensor:
        """The table that each key of a batch looks up."""
        tables = torch.arange(len(self.bag_lengths), device=device) % len(self.rows)
        counts = self.batch * torch.tensor(self.bag_lengths, device=device)
        return tables.repeat_interleave(counts, output_size=self.batch * sum(self.bag_lengths))

    def first_rows(self, device: torch.device) -> Tensor:
        """The number of each table's first row."""
        return torch.tensor([0, *self.rows[:-1]], device=device).cumsum(0)

    def draw(self, generator: torch.Generator) -> Tensor:
        """One batch of row numbers, feature-major."""
        device, power = generator.device, 1 - EXPONENT
        tables = self.tables_of_keys(device)
        rows = torch.tensor(self.rows, dtype=torch.float64, device=device)
        share = rows.new_empty(len(tables)).uniform_(generator=generator)
        if self.uniform:
            rank = share * rows[tables]
        else:
            rank = (1 + share * ((rows + 1) ** power - 1)[tables]) ** (1 / power) - 1
        return self.first_rows(device)[tables] + rank.minimum(rows[tables] - 1).long()

    def floor_bytes(self, distinct: float, output_dtype: torch.dtype) -> float:
        """Keys, lengths, output and its gradient; an index probe, a read and an update a row."""
        keys, bags = self.batch * sum(self.bag_lengths), self.batch * len(self.bag_lengths)
        output = output_dtype.itemsize * self.dim * bags
        return 8 * keys + 4 * bags + 2 * output + distinct * (40 + 3 * 4 * self.dim)


_ONE_EACH = (1,) * 26

GPU_WORKLOADS = (
    Workload("sequence", (1677721,) * 10, (1,) * 10, 104857, 128, pooled=False, rule=rules.SGD()),
    Workload("onehot16", DLRM_ROWS, _ONE_EACH, 65536, 16),
    Workload("onehot128", DLRM_ROWS, _ONE_EACH, 65536, 128),
    Workload("multihot", DLRM_ROWS, _DLRM_BAGS, 8192, 128),
    Workload("small", DLRM_ROWS, _ONE_EACH, 2048, 16),
    Workload("history", (5000000, 100000), (512, 128), 1024, 64),
)
VARIED_WORKLOADS = (
    Workload("uniform", DLRM_ROWS, _ONE_EACH, 65536, 16, uniform=True),
    *(Workload(f"onehot{dim}", DLRM_ROWS, _ONE_EACH, 65536, dim) for dim in (8, 17, 24, 100)),
    Workload("features300", (100000,) * 300, (1,) * 300, 4096, 32),
    Workload("narrow", (20000,) * 500, (1,) * 500, 4096, 4),
    Workload("ragged", DLRM_ROWS, _DLRM_BAGS, 8192, 32, ragged=True),
    Workload("adam", DLRM_ROWS, _ONE_EACH, 65536, 64, rule=rules.Adam()),
)
DLRM = Workload("dlrm", DLRM_ROWS, _DLRM_BAGS, 6912, 128)
"""The sparse half of MLPerf's DLRM-DCNv2, with one GPU's share of its batch."""
CPU_WORKLOADS = tuple(
    Workload(f"cpu{dim}", (1000000,), _ONE_EACH, 4096, dim, uniform=True) for dim in (16, 64)
)
# Its kernels take next to nothing, so it shows what the host spends on a step.
TINY = Workload("tiny", (1000,) * 26, _ONE_EACH, 4, 16)
WORKLOADS = {each.name: each for each in (*GPU_WORKLOADS, *VARIED_WORKLOADS, *CPU_WORKLOADS, TINY)}
