"""What the benchmarks find, and its form in JSON. Times are microseconds a step."""

import dataclasses
import itertools
import json
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from heterps.bench import saved
from heterps.bench.scaling.traffic import Traffic
from heterps.records import from_json

WEAK, STRONG = MODES = ("weak", "strong")
SPARSE, DLRM = MODELS = ("sparse", "dlrm")
EXACT = "none"
CODECS = {EXACT: None, "bfloat16": "bfloat16", "int16": "int16"}
"""Each value of --compression, and that of a module's `compression`."""


@dataclass(frozen=True)
class Variant:
    routing: str
    compression: str | None

    def __str__(self) -> str:
        return " ".join(filter(None, [self.routing, self.compression]))


@dataclass(frozen=True)
class Links:
    """Speeds are what one rank sends, in one direction, while all do. None costs no time."""

    inner_gb_s: float | None
    inter_gb_s: float | None
    latency_us: float
    """Of one all-to-all with next to no data."""
    message_us: float = 0.0
    """More latency, for each peer."""
    rendezvous_us: float = 0.0

    def __str__(self) -> str:
        rendezvous = f"{self.rendezvous_us:g} µs a rendezvous, " if self.rendezvous_us else ""
        return (
            f"{self.inner_gb_s} GB/s within a node, {self.inter_gb_s} GB/s between nodes, "
            f"{rendezvous}{self.latency_us:g} µs a call and {self.message_us:g} µs a peer"
        )


@dataclass(frozen=True)
class Host:
    """The host's time for an eager step of a world of one, and what each kind of hop adds."""

    step_us: float
    inner_hop_us: float
    inter_hop_us: float
    overlaps: bool
    """Whether the device works meanwhile."""


@dataclass(frozen=True)
class Kernels:
    """Measured: a rank's step in a world of one, and what each key that it receives adds."""

    alone_us: float
    key_us: float
    has_inner_link: bool
    """Whether `key_us` already holds the time of a node's own links."""
    copy_us: dict[str, float] | None = None
    """What a key adds to that if it comes by an all-to-all, for each of CODECS."""
    host: Host | None = None


@dataclass(frozen=True)
class Run:
    mode: str
    model: str
    ranks: int
    nodes: int
    batch: int
    """Of one rank."""
    variant: Variant
    step_us: float
    samples_a_second: float
    efficiency: float | None
    """Samples a second for each rank, over those of the smallest job's first variant."""
    over_plain: float | None
    stages_us: dict[str, float]
    phases_us: dict[str, float]
    traffic: Traffic | None
    owned: float | None
    """The distinct keys that the mean owner looks up and updates."""
    row_balance: float
    links: Links | None
    """As measured on the ranks that meet in its all-to-all calls, if the model fits the run."""
    side_by_side_us: float | None = None
    """The step of a world of one, if all of its ranks take one and wait for the slowest."""


@dataclass(frozen=True)
class Scaling:
    device: str
    library: str
    workload: str
    steps: int
    notes: list[str]
    runs: list[Run]
    kernels: Kernels | None = None

    def parts(self) -> list[list[Run]]:
        """The runs of each mode and model, in order of size."""
        return [list(runs) for _, runs in itertools.groupby(self.runs, lambda r: (r.mode, r.model))]


@dataclass(frozen=True)
class Routing:
    device: str
    workload: str
    scale: float
    batch: int
    ranks: int
    replayed: bool
    keys: int
    distinct: float
    received: float
    owned: float
    alone_us: float
    routed_us: float
    ratio: float
    note: str
    kernels: Kernels | None = None


@dataclass(frozen=True)
class Estimate:
    kernels_us: float
    wire_us: float
    latency_us: float
    copies_us: float = 0.0
    waits_us: float = 0.0
    host_us: float = 0.0
    """With the rendezvous. On a GPU, only what the device's time does not hide."""

    @property
    def step_us(self) -> float:
        return float(sum(dataclasses.astuple(self)))


@dataclass(frozen=True)
class Projected:
    ranks: int
    nodes: int
    variant: Variant
    traffic: Traffic
    projected: Estimate
    projected_step_us: float
    projected_samples_a_second: float
    projected_efficiency: float
    projected_replay_us: float | None = None
    """Of the step in a CUDA graph. The other figures are of an eager one."""


@dataclass(frozen=True)
class Comparison:
    ranks: int
    nodes: int
    variant: Variant
    measured_us: float
    projected_us: float
    error: float
    """The projected time over the measured, less 1."""


@dataclass(frozen=True)
class Check:
    device: str
    workload: str
    comparisons: list[Comparison]
    notes: list[str]


@dataclass(frozen=True)
class Projection:
    note: str
    kernels_measured_on: str
    kernel_notes: list[str]
    workload: str
    batch: int
    ranks_per_node: int
    kernels: Kernels
    given_links: Links
    jobs: list[Projected]
    checks: list[Check]
    slowdown: float = 1.0


Report = Scaling | Routing | Projection
_KINDS = {kind.__name__.lower(): kind for kind in typing.get_args(Report)}
_IGNORED_FIELDS = ("target_over_plain", "target_ratio")  # Stored reports may have them.


def to_json(report: Report) -> str:
    return saved.to_json(type(report).__name__.lower(), report)


def _with_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """A record may lack the fields that have a default."""
    fields = {name: value for name, value in given.items() if name not in _IGNORED_FIELDS}
    for kind in (*_KINDS.values(), Run, Links, Kernels, Estimate, Projected):
        defaults = {field.name: field.default for field in dataclasses.fields(kind)}
        filled = defaults | fields
        if (
            fields.keys() - {"kind"} <= defaults.keys()
            and dataclasses.MISSING not in filled.values()
        ):
            return filled
    return fields


def load(path: Path) -> Report:
    try:
        fields = {**json.loads(path.read_bytes(), object_hook=_with_defaults)}
        report: Report = from_json(_KINDS[fields.pop("kind")], fields)
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(
            f"{path} is not the JSON of `heterps bench` scaling, routing or project "
            f"({type(error).__name__}: {error}); write it with their --out"
        ) from error
    return report


def is_report(path: Path) -> bool:
    return saved.has_kind(path, _KINDS)
