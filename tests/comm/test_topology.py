import itertools
import sys
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from heterps import Path, Ring, Topology
from heterps.comm.job import discovery
from heterps.comm.job.topology import Routes

# Eight GPUs, as two fully linked fours with a link from each to its counterpart.
CUBE = [(a, b) for a, b in itertools.combinations(range(8), 2) if a // 4 == b // 4 or b == a + 4]


@st.composite
def topologies(draw):
    sizes = draw(st.lists(st.integers(1, 6), min_size=1, max_size=4))
    ranks = iter(draw(st.permutations(range(sum(sizes)))))
    nodes = [[next(ranks) for _ in range(size)] for size in sizes]
    links, near_card = [], []
    for node in nodes:
        links += [(rank, draw(st.sampled_from(node[:at]))) for at, rank in enumerate(node) if at]
        links += [pair for pair in itertools.combinations(node, 2) if draw(st.booleans())]
        near_card += draw(st.sets(st.sampled_from(node), min_size=1))
    return Topology(nodes, links=links, near_card=near_card)


@settings(deadline=None, database=None)
@given(topologies())
def test_the_hops_take_every_key_along_its_path_and_out_of_a_node_at_one_rank(topology):
    ranks, routes = range(topology.world_size), Routes(topology)
    hops = [routes.hops(rank) for rank in ranks]
    # A stage is: before or after the network, and which hop there. A rank may skip the network.
    stages = {}
    for rank in ranks:
        node = routes.node_of[rank]
        outward = max(len(topology.path(a, b).ranks) - 1 for a in node for b in node)
        inner = [hop for hop in hops[rank] if not hop.between_nodes]
        assert len(inner) == sum(not hop.between_nodes for hop in hops[node[0]])
        stages[rank] = inner[:outward], [h for h in hops[rank] if h.between_nodes], inner[outward:]
        assert hops[rank] == list(itertools.chain(*stages[rank]))

    exits = {}
    for source, owner in itertools.product(ranks, ranks):
        visited = [source]
        for phase in range(3):
            for number in range(len(stages[visited[-1]][phase])):
                here, there = visited[-1], stages[visited[-1]][phase][number].targets[owner]
                if there == here:
                    continue
                visited.append(there)
                if phase == 1:
                    assert there in routes.rail_of(here)
                    assert {here, there} <= set(topology.near_card)
                    assert exits.setdefault((routes.node_of[source], owner), here) == here
                else:
                    assert routes.linked(here, there)
        assert Path(tuple(visited)) == topology.path(source, owner)
        assert visited[-1] == owner


def test_regular_nodes_exchange_among_the_ranks_of_one_place():
    topology = Topology([[0, 1, 2], [3, 4, 5]])
    routes = Routes(topology)
    assert routes.rails == [(0, 3), (1, 4), (2, 5)]
    assert (topology.path(0, 5).ranks, topology.path(0, 3).relays) == ((0, 2, 5), ())
    assert [hop.between_nodes for hop in routes.hops(0)] == [False, True]


def test_a_pair_with_no_link_has_one_relay_and_a_rank_with_no_card_has_a_partner():
    links = CUBE + [(a + 8, b + 8) for a, b in CUBE]
    topology = Topology([range(8), range(8, 16)], links=links, near_card=[0, 1, 2, 3, 8, 9, 10, 11])
    assert topology.path(0, 5).relays in ((1,), (4,))
    assert topology.path(5, 13).ranks == (5, 1, 9, 13)
    assert eval(repr(topology)) == topology


@pytest.mark.parametrize(
    ("nodes", "options", "message"),
    [
        ([], {}, "each rank from 0"),
        ([[0], []], {}, "each rank from 0"),
        ([[0, 1], [1]], {}, "each rank from 0"),
        ([0, 1], {}, "must be a list"),
        ([[0, 1.0]], {}, "whole number"),
        ([[0], [1]], {"links": [(0, 1)]}, "share a node"),
        ([[0, 1, 2]], {"links": [(0, 1)]}, "none leads from rank 0 to 2"),
        ([[0], [1]], {"near_card": [0]}, r"no rank of the node \[1\]"),
        ([[0]], {"near_card": [3]}, "in no node"),
    ],
)
def test_a_topology_that_cannot_work_is_refused(nodes, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Topology(nodes, **options)


def test_a_path_is_between_ranks_of_the_job():
    with pytest.raises(ValueError, match="owner=2"):
        Topology([[0, 1]]).path(0, 2)


def test_a_ring_cannot_be_made_by_itself():
    with pytest.raises(TypeError, match="comes from a Communicator"):
        Ring()


def found(monkeypatch, nvlink, peer_access, near=()):
    """The topology of one node of eight GPUs, whose NVML reports these pairs."""
    nvml = types.SimpleNamespace(
        NVMLError=OSError,
        NVML_P2P_STATUS_OK=0,
        NVML_P2P_CAPS_INDEX_NVLINK=nvlink,
        NVML_P2P_CAPS_INDEX_WRITE=peer_access,
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByUUID=int,
        nvmlDeviceGetP2PStatus=lambda a, b, pairs: 0 if (min(a, b), max(a, b)) in pairs else 5,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    places = [{"node": "a", "gpu": str(rank)} for rank in range(8)]
    reaches = [discovery.connectivity(rank, places, torch.device("cpu")) for rank in range(8)]
    for rank in near:
        reaches[rank]["near_card"] = True
    return discovery.assemble(discovery.nodes_of(places), reaches)


def test_discovery_prefers_nvlink_where_it_joins_the_node(monkeypatch):
    every, bridged = list(itertools.combinations(range(8), 2)), [(0, 1), (2, 3), (4, 5), (6, 7)]
    assert found(monkeypatch, CUBE, every, [1]) == Topology([range(8)], links=CUBE, near_card=[1])
    assert found(monkeypatch, bridged, CUBE).links == tuple(CUBE)
    assert found(monkeypatch, list(itertools.pairwise(range(8))), every).links == tuple(every)
    assert found(monkeypatch, [], bridged) == Topology([range(8)])


@pytest.mark.parametrize(
    ("variables", "near"),
    [
        ({}, [0, 1, 2]),
        ({"NCCL_IB_HCA": "mlx5_1"}, [1, 2]),
        ({"NCCL_IB_HCA": "=mlx5_1,mlx5_3"}, [1]),
        ({"NCCL_IB_HCA": "^mlx5_1"}, [0]),
        ({"NCCL_IB_HCA": "^=mlx5_1,"}, [0, 2]),
        ({"NCCL_IB_HCA": "mlx5:2"}, [2]),
        ({"NCCL_IB_HCA": "=mlx5_0::0:0,mlx5_1:1:0:1,mlx5_10:1"}, [0, 1]),
        ({"NCCL_IB_HCA": "mlx5_3"}, [4]),
        ({"NCCL_IB_DISABLE": "1"}, [4]),
    ],
    ids=str,
)
def test_a_gpu_is_near_a_card_behind_its_root_port_that_nccl_would_use(
    tmp_path, monkeypatch, variables, near
):
    monkeypatch.setattr(discovery, "SYSFS", tmp_path)
    for name in ("NCCL_IB_HCA", "NCCL_IB_DISABLE"):
        monkeypatch.setenv(name, variables.get(name, ""))
    cards = {
        "infiniband/mlx5_0": {"ports/1/state": "4: ACTIVE"},
        "infiniband/mlx5_1": {"ports/1/state": "4: ACTIVE"},
        "infiniband/mlx5_10": {"ports/1/state": "2: INIT", "ports/2/state": "4: ACTIVE"},
        "infiniband/mlx5_3": {"ports/1/state": "1: DOWN"},
        "net/eth0": {"operstate": "up"},
        "net/eth1": {"operstate": "down"},
    }
    (tmp_path / "bus/pci/devices").mkdir(parents=True)
    for gpu, (card, files) in enumerate(cards.items()):
        for name, text in files.items():
            (file := tmp_path / "class" / card / name).parent.mkdir(parents=True)
            file.write_text(f"{text}\n")
        switch = tmp_path / f"devices/pci0000:00/0000:00:0{gpu}.0/0000:{gpu}1:00.0"
        for slot, link in enumerate((f"bus/pci/devices/{gpu}", f"class/{card}/device")):
            (target := switch / f"0000:{gpu}2:0{slot}.0").mkdir(parents=True)
            (tmp_path / link).symlink_to(target)
    assert [gpu for gpu in range(len(cards) + 1) if discovery.is_near_card(str(gpu))] == near


def test_a_real_gpu_can_be_looked_up(gpu):
    pynvml, device = pytest.importorskip("pynvml"), torch.device(gpu, 0)
    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByUUID(name := discovery.gpu_id(device))
    assert (
        pynvml.nvmlDeviceGetPciInfo(handle).busId.lower().endswith(discovery._bus_address(device))
    )
    for capability in discovery.CAPABILITIES.values():
        assert discovery._supports(name, name, capability) in (False, True)


@pytest.mark.parametrize(
    ("declared", "nodes"), [("2", [[0, 1], [2, 3], [4]]), ("", [[0, 1, 2, 3, 4]])]
)
def test_ranks_per_node_can_be_declared(monkeypatch, declared, nodes):
    monkeypatch.setenv("HETERPS_RANKS_PER_NODE", declared)
    cpu = torch.device("cpu")
    assert discovery.nodes_of([discovery.rank_location(rank, cpu) for rank in range(5)]) == nodes
    monkeypatch.setenv("HETERPS_RANKS_PER_NODE", "two")
    with pytest.raises(ValueError, match="HETERPS_RANKS_PER_NODE='two'"):
        discovery.rank_location(0, cpu)
