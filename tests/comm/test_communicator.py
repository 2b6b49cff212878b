import datetime
import inspect
import os

import jobs
import pytest
import torch
import torch.distributed as dist
from jobs import Job, Shape, on_ranks

import heterps
from heterps import HeterComm, TableConfig
from heterps.bench.local_ranks import on_local_ranks

direct = on_ranks(routes=["direct"])


def check_collectives(ring, device):
    rank, size = ring.rank, ring.world_size

    def result(tensor):
        ring.wait_comm()
        return tensor.tolist()

    def own(*values):
        tensor = torch.tensor(values, device=device)
        ring.wait_compute()
        return tensor

    assert result(ring.all_reduce(own(rank + 1.0))) == [size * (size + 1) / 2]
    assert result(ring.all_reduce(own(rank, 9, -rank)[::2], "max")) == [size - 1, 0]
    assert result(ring.broadcast(own(rank), size - 1)) == [size - 1]
    assert result(ring.all_gather(own(rank, 7))) == [[r, 7] for r in range(size)]
    assert result(ring.all_gather(own(rank)[0])) == list(range(size))
    assert result(ring.all_to_all(own(*[rank] * size))) == list(range(size))
    sent = own(*(10 * rank + r for r in range(size) for _ in range(r)), -1)[:-1]
    received = ring.all_to_all(sent, list(range(size)), [rank] * size)
    assert result(received) == [10 * r + rank for r in range(size) for _ in range(rank)]
    if size > 1:
        inbox = own(-1)
        with ring.grouped():
            ring.send(own(rank), (rank + 1) % size)
            ring.receive(inbox, (rank - 1) % size)
        assert result(inbox) == [(rank - 1) % size]
        if rank == 0:
            ring.send(own(42), size - 1)
        elif rank == size - 1:
            assert result(ring.receive(inbox, 0)) == [42]


@direct
def test_every_ring_has_every_collective(job):
    communicator, each = job.communicator, int(job.layout[2])
    assert (communicator.rank, communicator.world_size) == (dist.get_rank(), job.size)
    assert (communicator.node, communicator.local_rank) == divmod(job.rank, each)
    assert communicator.inner.ranks == tuple(
        r for r in range(job.size) if r // each == job.rank // each
    )
    if job.layout[0] == "2":
        assert communicator.inter.ranks == (job.rank % each, job.rank % each + each)
    for ring in (communicator, communicator.inner, communicator.inter, communicator.rings[1]):
        check_collectives(ring, job.device)
    communicator.synchronize()


@on_ranks(devices=["cuda"], layouts=["2x1"], launchers=["torchrun"])
def test_a_ring_runs_beside_compute_and_is_ordered_by_its_events(job):
    first, second = job.communicator.rings
    early, late = torch.ones(2, 1000, device="cuda")
    for ring in (first, second):
        ring.wait_compute(), ring.all_reduce(torch.ones(1000, device="cuda"))
    late.mul_(1), torch.cuda._sleep(1), torch.cuda.synchronize()
    torch.cuda._sleep(3 * 10**9)
    late.mul_(5)
    computed = torch.cuda.current_stream().record_event()
    first.all_reduce(early)
    first.stream.synchronize()
    assert not computed.query()
    second.wait_compute(), second.all_reduce(late), second.wait_comm()
    assert (early.unique().item(), late.unique().item()) == (2, 10)


def test_one_process_needs_no_process_group(device):
    with heterps.Communicator(device=device) as communicator:
        check_collectives(communicator.rings[0], device)
        communicator.barrier()
        assert list(heterps.join([1, 2], group=communicator)) == [1, 2]
        assert HeterComm([TableConfig("t", 1)], group=communicator).stats()["exchange"] is None
    with pytest.raises(heterps.StateError, match="closed"):
        communicator.all_reduce(torch.ones(1))


def test_init_with_no_launcher_makes_a_group_of_one_and_close_removes_it(device):
    with heterps.init(device=device, timeout=datetime.timedelta(minutes=2)) as communicator:
        assert (communicator.timeout, dist.get_world_size()) == (120, 1)
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, device=device))
    assert not dist.is_initialized()


@pytest.mark.filterwarnings("ignore:Device capability")
def test_bad_arguments_are_refused(monkeypatch):
    alone, ones = heterps.Communicator(device="cpu"), torch.ones(2)
    for call, message in (
        (lambda: heterps.Communicator("world"), "group='world' must be"),
        (lambda: heterps.init(timeout=0), "timeout=0"),
        (lambda: heterps.init(backend="pigeon"), "backend='pigeon'"),
        (lambda: heterps.init(rings=-1), "rings=-1"),
        (lambda: heterps.init(topology=heterps.Topology([[0, 1]])), "has 2 ranks"),
        (lambda: HeterComm([TableConfig("t", 1)], compression="zip"), "compression='zip'"),
        (lambda: alone.all_reduce(ones, "mean"), "op='mean'"),
        (lambda: alone.all_gather([1]), "tensor is a list"),
        (lambda: alone.all_to_all(ones, [1], [1]), "add up"),
        (lambda: alone.send(ones, 0), "is this rank"),
        (lambda: alone.broadcast(ones, 1), "source=1"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            call()
        assert not dist.is_initialized()
    monkeypatch.setenv("HETERPS_TIMEOUT", "soon")
    with pytest.raises(ValueError, match="HETERPS_TIMEOUT='soon'"):
        heterps.init()


def test_mpirun_without_mpi4py_says_what_to_install():
    code = (
        "import sys, heterps; sys.modules['mpi4py'] = None\n"
        "try: heterps.init()\n"
        "except heterps.BackendError as error: print(error)"
    )
    assert 'pip install "heterps[mpi]"' in jobs.python("-c", code, OMPI_COMM_WORLD_SIZE="2").stdout


def shard_sizes(group, device):
    comm = HeterComm([TableConfig("t", 2)], device=device, group=group)
    comm.pull_sparse("t", torch.arange(100))
    return comm.size("t"), 0 < comm.stats()["tables"]["t"]["rows"] < 100


@on_ranks(layouts=["2x2"], routes=["direct"])
def test_tables_can_live_on_some_of_the_ranks(job):
    groups = [dist.new_group(ranks) for ranks in ([0, 1, 3], [2])]
    assert shard_sizes(groups[job.rank == 2], job.device) == (100, job.rank != 2)
    with pytest.raises(TypeError, match="holds this rank"):
        shard_sizes(groups[job.rank != 2], job.device)


def use_a_vendors_backend(job):
    made = []

    def create(store, rank, size, timeout):
        made.append(size)
        return dist.ProcessGroupGloo(store, rank, size, timeout)

    dist.Backend.register_backend("vendor", create, devices=["cpu"])
    dist.init_process_group("vendor", timeout=datetime.timedelta(seconds=77))
    assert shard_sizes(None, "cpu") == (100, True)
    comm = HeterComm([TableConfig("t", 2)], device="cpu")
    assert comm.stats()["exchange"]["hops"][0]["transport"] == "vendor"
    assert len(made) > 1
    check_collectives(communicator := heterps.init(device="cpu"), "cpu")
    communicator.close()
    assert dist.is_initialized()
    if "sort_ranks" in inspect.signature(dist.new_group).parameters:
        with pytest.raises(ValueError, match=r"ranks \[1, 0\]; give them in ascending order"):
            heterps.Communicator(dist.new_group([1, 0], sort_ranks=False), device="cpu")
    return communicator.timeout


def test_the_users_own_group_gives_its_backend_and_its_timeout():
    with Job(Shape("cpu", "forked", "2x1"), init=False) as job:
        assert job.run(use_a_vendors_backend) == [77, 77]


def use_nccl_alone(job):
    dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
    sizes = [shard_sizes(None, device) for device in ("cuda", "cpu")]
    dist.destroy_process_group()
    return sizes


def test_a_group_with_nccl_alone_serves_both_devices(gpu):
    with Job(Shape(gpu, "forked", "2x1"), init=False) as job:
        assert job.run(use_nccl_alone) == [[(100, True)] * 2] * 2
        assert job.stop() == [0, 0]


def use_nccl_on_some_ranks(job):
    dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
    _, group = dist.new_group([0, 2]), dist.new_group([0, 1])
    if job.rank < 2:
        with heterps.Communicator(group) as communicator:
            check_collectives(communicator.rings[0], "cuda")
            assert shard_sizes(communicator, "cuda") == (100, True)
        assert shard_sizes(group, "cuda") == (100, True)
    dist.barrier()
    dist.destroy_process_group()


def test_nccl_serves_some_ranks_while_the_others_do_nothing(gpu):
    with Job(Shape(gpu, "forked", "3x1"), init=False) as job:
        job.run(use_nccl_on_some_ranks)
        assert job.stop() == [0, 0, 0]


def send_before_any_collective(job):
    dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
    with heterps.init() as communicator:
        tensor = torch.full((3,), float(job.rank), device="cuda")
        if job.rank == 2:
            communicator.send(tensor, 1)
        elif job.rank == 1:
            communicator.receive(tensor, 2)
        values = tensor.tolist()
        communicator.barrier()
        with pytest.raises(heterps.StateError, match="before the capture"):  # noqa: SIM117
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                communicator.all_reduce(tensor.mul_(1))
        check_collectives(communicator, "cuda")
    dist.destroy_process_group()
    return values[0]


def test_nccl_connects_only_the_ranks_of_a_call_and_never_in_a_capture(gpu):
    with Job(Shape(gpu, "forked", "3x1"), init=False) as job:
        assert job.run(send_before_any_collective) == [0, 2, 2]
        assert job.stop() == [0, 0, 0]


def differ_in_options(job):
    with pytest.raises(heterps.PeerError, match=r"rank 0 has rings=0.*rank 1 has rings=1"):
        heterps.init(device="cpu", rings=job.rank)
    os.environ["RANK"] = "first"
    with pytest.raises(ValueError, match=r"\$RANK is 'first'"):
        heterps.init()


def test_ranks_with_different_options_are_refused():
    with Job(Shape("cpu", "forked", "1x2"), init=False) as job:
        job.run(differ_in_options)


@pytest.mark.parametrize("size", [1, 2])
def test_all_to_all_writes_to_a_tensor_that_was_made_in_inference_mode(size):
    def run(communicator):
        with torch.inference_mode():
            outs = torch.empty(2), torch.empty(2, 2)[:, 0]
        return [communicator.all_to_all(torch.ones(2), out=out).tolist() for out in outs]

    assert on_local_ranks(size, torch.device("cpu"), run, 60) == [[[1, 1]] * 2] * size
