import json

import pytest
from jobs import Shape, launch, on_ranks

from heterps import HeterComm
from heterps.cli import cluster
from heterps.cli.doctor import doctor


@pytest.mark.parametrize(
    "shape",
    [
        Shape("cpu", "torchrun", "2x2").param(),
        Shape("cpu", "mpirun", "2x2").param(),
        Shape("cuda", "torchrun", "2x2").param(),
    ],
)
def test_doctor_checks_a_job_and_rank_0_reports(shape):
    command = ["-m", "heterps", "doctor", "--cluster", "--json", "--device", shape.device]
    done = launch(shape.launcher, 4, *command, HETERPS_RANKS_PER_NODE="2")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "ranks": 4,
        "backend": shape.device,
        "topology": "Topology([[0, 1], [2, 3]])",
        "within_nodes": "peer memory",
        "between_nodes": "gloo",
        "fallback": None,
        "problem": None,
    }


@on_ranks(devices=["cpu"], layouts=["1x2"], routes=["direct"], launchers=["torchrun"])
def test_the_cluster_check_names_a_rank_that_pulls_wrong_values(job):
    pull = HeterComm.pull_sparse
    job.patch.setattr(HeterComm, "pull_sparse", lambda *call: pull(*call) + job.rank)
    report = cluster.examine_cluster(job.communicator)
    assert report["problem"] == "the ranks [1] pulled wrong values"


def test_the_cluster_check_needs_a_launcher():
    with pytest.raises(ValueError, match="start it with torchrun or mpirun"):
        doctor(cluster=True)
