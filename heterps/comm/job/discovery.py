"""Finds a job's topology, from what each rank can see of its own machine."""

import contextlib
import itertools
import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

import torch

from heterps.comm.job.topology import Topology, distances
from heterps.errors import BackendError

SYSFS = Path("/sys")

# Past one relay, a slower link that is direct is the better way.
_MOST_LINKS = 2

# NVML's names for the kinds of link, the fastest first.
CAPABILITIES = {"NVLink": "NVML_P2P_CAPS_INDEX_NVLINK", "PCIe": "NVML_P2P_CAPS_INDEX_WRITE"}


class RankLocation(TypedDict):
    """Names that are equal for the ranks that share a node, or a GPU."""

    node: str
    gpu: str | None


class Connectivity(TypedDict):
    peers: dict[str, list[int]]
    """The ranks of the node whose memory a rank reaches, by kind of link."""
    near_card: bool


def machine() -> str:
    """Machines made from one image can have one name."""
    return f"{socket.gethostname()}/{_reads(Path('/proc/sys/kernel/random/boot_id'))}"


def rank_location(job_rank: int, device: torch.device) -> RankLocation:
    part = os.environ.get("GROUP_RANK", "")  # Two torchrun agents on one machine are two nodes.
    if declared := os.environ.get("HETERPS_RANKS_PER_NODE"):
        if not declared.isdecimal() or int(declared) == 0:
            raise ValueError(f"HETERPS_RANKS_PER_NODE={declared!r} must be a whole number above 0")
        part = str(job_rank // int(declared))
    return {"node": f"{machine()}/{part}", "gpu": gpu_id(device)}


def gpu_id(device: torch.device) -> str | None:
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None


def nodes_of(locations: Sequence[RankLocation]) -> list[list[int]]:
    nodes: dict[str, list[int]] = {}
    for rank, location in enumerate(locations):
        nodes.setdefault(location["node"], []).append(rank)
    return list(nodes.values())


def connectivity(
    rank: int, locations: Sequence[RankLocation], device: torch.device
) -> Connectivity:
    own = locations[rank]["gpu"]
    peers = {
        r: location["gpu"]
        for r, location in enumerate(locations)
        if location["node"] == locations[rank]["node"]
    }

    def over(capability: str) -> list[int]:
        return [r for r, gpu in peers.items() if gpu == own or _supports(own, gpu, capability)]

    return {
        "peers": {kind: over(capability) for kind, capability in CAPABILITIES.items()},
        "near_card": device.type == "cuda" and is_near_card(_bus_address(device)),
    }


def _supports(a: str | None, b: str | None, capability: str) -> bool:
    """NVML also sees the GPUs that CUDA_VISIBLE_DEVICES hides."""
    if a is None or b is None:
        return False
    try:
        import pynvml
    except ImportError:
        return False
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByUUID, (a, b))
        status = pynvml.nvmlDeviceGetP2PStatus(*handles, getattr(pynvml, capability))
    except pynvml.NVMLError:
        return False
    return bool(status == pynvml.NVML_P2P_STATUS_OK)


def require_nvlink(gpus: Sequence[str | None]) -> None:
    """For a kernel that reads from all of them. Past two GPUs, NCCL's ring suits PCIe better."""
    distinct = sorted({gpu for gpu in gpus if gpu})
    for a, b in itertools.combinations(distinct, 2) if len(distinct) > 2 else ():
        if not _supports(a, b, CAPABILITIES["NVLink"]):
            raise BackendError(f"the node has {len(distinct)} GPUs, and no NVLink joins {a} to {b}")


def _bus_address(device: torch.device) -> str:
    gpu: Any = torch.cuda.get_device_properties(device)
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"


def _is_selected(card: str, port: str) -> bool:
    """NCCL_IB_HCA lists `prefix[:port]`, after `^` to exclude them and `=` for whole names."""
    text = os.environ.get("NCCL_IB_HCA", "")
    excludes, text = text.startswith("^"), text.removeprefix("^")
    exact, text = text.startswith("="), text.removeprefix("=")
    entries = [f"{entry}:".split(":")[:2] for entry in text.split(",")]
    matches = [
        (card == name if exact else card.startswith(name)) and number in ("", port)
        for name, number in entries
        if name
    ]
    return (any(matches) or not matches) != excludes


def _reads(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text().strip()
    return ""


def _cards() -> list[Path]:
    """Those that NCCL would use: the RDMA cards with an active port, or else any that are up."""
    rdma = [
        port.parents[1] / "device"
        for port in SYSFS.glob("class/infiniband/*/ports/*")
        if _reads(port / "state").endswith(": ACTIVE")
        and _is_selected(port.parents[1].name, port.name)
    ]
    if rdma and os.environ.get("NCCL_IB_DISABLE", "0") in ("", "0"):
        return rdma
    plain = SYSFS.glob("class/net/*/device")
    return [card for card in plain if _reads(card.parent / "operstate") != "down"]


def is_near_card(bus_address: str) -> bool:
    """Whether a network card is behind the same PCIe root port."""

    def root_port(link: Path) -> tuple[str, ...]:
        steps = link.resolve().parts
        bridges = [at for at, step in enumerate(steps) if step.startswith("pci")]
        return steps[: bridges[-1] + 2] if bridges else ()

    gpu = SYSFS / "bus/pci/devices" / bus_address
    return gpu.exists() and root_port(gpu) in map(root_port, _cards())


def assemble(nodes: Sequence[Sequence[int]], reports: Sequence[Connectivity]) -> Topology:
    """Each node uses its fastest kind of link that joins all of its ranks closely enough.

    If none does, or none is known, all pairs count as linked, and the probe of peer memory decides.
    """
    links: list[tuple[int, int]] = []
    near_card: list[int] = []
    peers = [report["peers"] for report in reports]
    for node in nodes:
        every = list(itertools.combinations(node, 2))
        found = (
            [(a, b) for a, b in every if b in peers[a][kind] and a in peers[b][kind]]
            for kind in CAPABILITIES
        )
        links += next((pairs for pairs in found if _joins(node, pairs)), every)
        near_card += [rank for rank in node if reports[rank]["near_card"]] or node
    return Topology(nodes, links=links, near_card=near_card)


def _joins(node: Sequence[int], links: list[tuple[int, int]]) -> bool:
    reached = distances(node, links).values()
    return all(len(row) == len(node) and max(row.values()) <= _MOST_LINKS for row in reached)


def is_gone(process: int) -> bool:
    """Whether a process of this machine has ended, even if it is still freeing its memory."""
    try:
        os.readlink(f"/proc/{process}/exe")
    except OSError as error:
        return isinstance(error, FileNotFoundError | ProcessLookupError)
    return False
