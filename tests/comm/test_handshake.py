"""Ranks meet through a store that may hold a failed attempt's keys, or be gone."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jobs
import pytest
import torch.distributed as dist

import heterps
from heterps.comm.job import process_groups
from heterps.comm.job.process_groups import handshake

SCRIPT = """
import os, pathlib, time, heterps
node = os.environ["GROUP_RANK"]
mark = pathlib.Path(__file__).with_name(node)
with heterps.init(device="cpu", timeout=60) as job:
    if not mark.exists():
        mark.touch()
        job.barrier()
        time.sleep(600) if job.rank else os._exit(1)
    print(job.topology)
"""


@pytest.mark.parametrize("early", [0, 1, 2])
def test_ranks_meet_after_an_attempt_that_only_one_reached(early):
    store = dist.HashStore()
    with pytest.raises(heterps.PeerError, match="did not reach"):
        handshake(store, early, 3, "stale", 0.05)

    def meet(rank):
        return [handshake(store, rank, 3, [number, rank], 60)[0] for number in range(20)]

    with ThreadPoolExecutor(3) as pool:
        infos = list(pool.map(meet, range(3)))
    assert infos == [[[[number, rank] for rank in range(3)] for number in range(20)]] * 3


def test_rank_0_goes_on_without_a_rank_that_has_come_and_then_stopped():
    store, released = dist.HashStore(), threading.Event()

    class StopsAtTheEnd(dist.PrefixStore):
        def multi_get(self, keys):
            released.wait()
            return super().multi_get(keys)

    def wrap(prefix, inner):
        return (StopsAtTheEnd if inner is theirs else dist.PrefixStore)(prefix, inner)

    theirs = dist.PrefixStore("job", store)
    with ThreadPoolExecutor(2) as pool, mock.patch.object(process_groups, "PrefixStore", wrap):
        first = pool.submit(handshake, dist.PrefixStore("job", store), 0, 2, "a", 600)
        pool.submit(handshake, theirs, 1, 2, "b", 600)
        try:
            assert first.result(60)[0] == ["a", "b"]
        finally:
            released.set()


def test_a_store_that_is_gone_is_not_blamed_on_the_ranks_that_have_yet_to_come():
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    client = dist.TCPStore("127.0.0.1", server.port)
    del server
    with pytest.raises(heterps.PeerError, match=r"^the job's store is gone, .* rank 0 or its"):
        handshake(client, 1, 3, None, 60)


def test_torchrun_restarts_two_nodes_after_one_has_failed(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{jobs.free_port()}"]
    torchrun += ["--local-addr=127.0.0.1", script]
    agents = [jobs.piped(torchrun, PYTHON_EXEC=jobs.forked.executable()) for _ in range(2)]
    assert jobs.finish(agents).stdout == "Topology([[0], [1]])\n" * 2
