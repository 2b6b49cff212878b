"""MPI_Finalize waits for all ranks, and must not keep a failed job alive."""

import jobs
import pytest

pytestmark = pytest.mark.skipif(not jobs.has_mpi(), reason="needs Open MPI")

CASES = {
    "all exit with 0 in a with block": ("with heterps.init(device='cpu'): sys.exit(0)", 0, ""),
    "one is busy for longer than the timeout": (
        "job = heterps.init(device='cpu', timeout=8); time.sleep(10 * job.rank); print('saved')",
        0,
        "saved\nsaved",
    ),
    "one ends early, and two go on for longer than the timeout": (
        "import torch; job = heterps.init(device='cpu'); job.barrier()\n"
        "if job.rank == 2: job._watchdog.seconds = 0.2; sys.exit()\n"
        "time.sleep(3); (job.send if job.rank else job.receive)(torch.ones(1), 1 - job.rank)\n"
        "print('sent')",
        0,
        "sent",
    ),
    "one exits while the other needs it": (
        "job = heterps.init(device='cpu')\n"
        "if job.rank: sys.exit(3)\n"
        "try: job.barrier()\n"
        "except heterps.PeerError: time.sleep(600)",
        3,
        "",
    ),
    "one is stuck, and the script has imported MPI": (
        "from mpi4py import MPI\n"
        "job = heterps.init(device='cpu', timeout=8); time.sleep(600 * job.rank); job.barrier()",
        1,
        "",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_job_under_mpirun_ends_with_the_right_status(case):
    code, status, printed = CASES[case]
    job = jobs.launch(
        "mpirun", 3 if "two go on" in case else 2, "-c", f"import sys, time, heterps\n{code}"
    )
    assert (job.returncode, printed in job.stdout) == (status, True)
