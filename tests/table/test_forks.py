"""A forked worker has a copy of the tables' memory, but the parent's own files and peers."""

import copy
import pickle

import pytest
import torch
from helpers import assert_same_bits
from jobs import on_ranks
from tier_helpers import KEYS, assert_same_rows, storage_over, table, twins, vectors

import heterps

pytestmark = [pytest.mark.filterwarnings("ignore:.*fork"), pytest.mark.usefixtures("one_thread")]


def read_in_a_worker(comm):
    """Every row, or the error. The worker then lets go of its copy."""

    def read(_):
        try:
            return torch.cat([comm.find("t", keys)[0] for keys in KEYS.split(200)])
        except heterps.Error as error:
            return error
        finally:
            comm.close()

    options = {"num_workers": 1, "multiprocessing_context": "fork", "collate_fn": read}
    (result,) = torch.utils.data.DataLoader([0], **options)
    return result


def test_a_worker_reads_its_own_copy_of_tiers_in_memory(tmp_path):
    comm, twin = twins("cpu", storage_over("host", tmp_path))
    assert_same_bits(read_in_a_worker(comm), vectors(KEYS))
    assert_same_rows(comm, twin)


@pytest.mark.parametrize("lower", ["host+disk", "disk"])
def test_a_worker_is_refused_tables_with_a_disk_and_the_parents_rows_stay(tmp_path, lower):
    comm, twin = twins("cpu", storage_over(lower, tmp_path))
    error = read_in_a_worker(comm)
    assert_same_rows(comm, twin)
    assert isinstance(error, heterps.StateError)
    assert "forked" in str(error)


@on_ranks(devices=["cpu"], layouts=["1x2", "2x1"], routes=["direct"], launchers=["torchrun"])
def test_a_worker_is_refused_spread_tables_and_the_job_goes_on(job):
    comm = table("cpu")
    error = read_in_a_worker(comm)
    assert_same_bits(comm.pull_sparse("t", KEYS), vectors(KEYS))
    assert isinstance(error, heterps.StateError)
    assert f"forked from rank {job.rank}" in str(error)


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_an_optimizer_refuses_to_be_copied(duplicate):
    optimizer = heterps.Optimizer(heterps.Embedding(2, name="t", device="cpu"))
    with pytest.raises(TypeError, match=r"cannot be pickled or copied; use its state_dict"):
        duplicate(optimizer)
