"""A failed attempt leaves its keys in torchrun's store, and the next must not trip over them."""

import sys
from concurrent.futures import ThreadPoolExecutor

import jobs
import pytest
import torch.distributed as dist

import heterps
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


def test_torchrun_restarts_two_nodes_after_one_has_failed(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{jobs.free_port()}"]
    torchrun += ["--local-addr=127.0.0.1", script]
    agents = [jobs.piped(torchrun, PYTHON_EXEC=jobs.forked.executable()) for _ in range(2)]
    assert jobs.finish(agents).stdout == "Topology([[0], [1]])\n" * 2
