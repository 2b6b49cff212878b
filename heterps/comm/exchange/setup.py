"""Chooses what carries each of a rank's hops."""

import warnings
from collections.abc import Callable

from heterps.backend.exchange import MOST_PARTS, MOST_PEERS, Codec
from heterps.comm.exchange.barrier import Barrier, try_peer_memory
from heterps.comm.exchange.collective_link import CollectiveLink
from heterps.comm.exchange.link import Link, Station
from heterps.comm.exchange.peer_link import PeerLink
from heterps.comm.job.communicator import Communicator, first_problem
from heterps.errors import BackendError


def peer_memory_problem(
    communicator: Communicator, attempt: Callable[[], object], instead: str
) -> str | None:
    """If `attempt` raises BackendError on any rank, all warn of what they do `instead`."""
    problem = communicator._board_problem
    if problem is None:
        try:
            attempt()
        except BackendError as error:
            problem = str(error)
        problem = first_problem(communicator._gather(problem))
    if problem is not None:
        text = f"peer memory does not work ({problem}), so {instead}"
        warnings.warn(text, RuntimeWarning, stacklevel=2)
    return problem


def _open_peer_memory(station: Station) -> tuple[Barrier | None, str | None]:
    """The node's barrier, or the reason why no rank of the job will use peer memory."""
    communicator, backend, mover, _, storage = station
    board, barrier = communicator._board, None

    def attempt() -> None:
        nonlocal barrier
        if board is None:
            return
        if len(board.ranks) > MOST_PEERS:
            raise BackendError(f"the node has more than {MOST_PEERS} ranks")
        signals = storage.window("signals", 16 * len(board.ranks))
        barrier = Barrier(backend, mover, signals, board.ranks, board.own)
        try_peer_memory(backend, mover, storage, board)

    instead = (
        "all ranks use collectives within their nodes. That is slower, and cannot be captured in a "
        "CUDA graph"
    )
    if problem := peer_memory_problem(communicator, attempt, instead):
        storage.close()
        return None, problem
    return barrier, None


def open_links(station: Station, codec: Codec) -> tuple[list[Link], str | None]:
    """A link for each hop, and the reason if they have fallen back on collectives."""
    communicator = station.communicator
    topology, board = communicator.topology, communicator._board
    if max(map(len, (*topology.nodes, *topology._rails))) > MOST_PARTS:
        raise ValueError(f"a hop joins more than {MOST_PARTS} ranks; use a smaller group")
    communicator._exports.free_unmapped(communicator._gather)
    barrier, problem = _open_peer_memory(station)
    links: list[Link] = []
    for hop in topology._hops(communicator.rank):
        if hop.between_nodes:
            links.append(CollectiveLink(station, hop, communicator.inter, codec))
        elif barrier is None or board is None:
            links.append(CollectiveLink(station, hop, communicator.inner, Codec.EXACT))
        else:
            links.append(PeerLink(station, hop, board, barrier))
    return links, problem
