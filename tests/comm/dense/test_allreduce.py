import copy
import gc
import itertools
import math
import os
import threading
import time
import weakref

import pytest
import torch
from dense_oracle import DTYPES, drawn, misaligned, ordered_sum, terms_of
from helpers import assert_same_bits, rank_7_was_late
from hypothesis import given
from hypothesis import strategies as st
from jobs import on_ranks

import heterps
from heterps.backend import backend_for
from heterps.backend.allreduce_ops import Cut, Message
from heterps.bench.local_ranks import on_local_ranks
from heterps.comm.dense.workspace import Workspace
from heterps.comm.exchange.peer_link import BarrierKind

ONE_SHOT_BYTES, MAX_BYTES = 2**12, 2**16
TORCHRUN = {"launchers": ["torchrun"]}
DIRECT = {"routes": ["direct"], **TORCHRUN}


def small(job):
    return heterps.CustomAllreduce(
        job.group, device=job.device, one_shot_bytes=ONE_SHOT_BYTES, max_bytes=MAX_BYTES
    )


def falls_back(job):
    return job.route == "collectives" or (job.route, job.layout) == ("relayed", "1x3")


def assert_same_on_all_ranks(job, tensor):
    for part in job.communicator.all_gather(tensor.cpu().view(torch.uint8)):
        assert torch.equal(part, tensor.cpu().view(torch.uint8))


@on_ranks
def test_sums_are_in_float32_and_rank_order_at_any_length(job):
    allreduce, nodes = small(job), job.communicator.topology.nodes
    assert (allreduce.rank, allreduce.world_size) == (job.rank, job.size)
    for dtype in DTYPES:
        limits = [limit // dtype.itemsize for limit in (ONE_SHOT_BYTES, MAX_BYTES)]
        lengths = [0, 1, 7, 5001, *(limit + more for limit in limits for more in (-1, 0, 1))]
        for number, length in enumerate(lengths):
            terms, op = terms_of(job.size, dtype, length), ("sum", "mean")[number % 2]
            expected = (ordered_sum(terms, nodes) / (job.size if op == "mean" else 1)).to(dtype)
            tensor = terms[job.rank].to(job.device)
            assert allreduce.all_reduce(tensor, op) is tensor
            if falls_back(job) or length > limits[1]:
                torch.testing.assert_close(tensor.cpu(), expected)
                assert_same_on_all_ranks(job, tensor)
            else:
                assert_same_bits(tensor, expected)
    paths = {"one_shot": 15, "two_shot": 12} if len(nodes) == 1 else {"between_nodes": 27}
    stats = allreduce.stats()
    assert stats["calls"] == ({"library": 30} if falls_back(job) else {**paths, "library": 3})
    assert bool(stats["fallback"]) == falls_back(job) == (stats["buffer_bytes"] == 0)


@on_ranks(**DIRECT)
def test_the_default_limits_carry_megabytes(job):
    torch.set_num_threads(2)
    with heterps.CustomAllreduce(device=job.device) as allreduce:
        for dtype, length in ((torch.float16, 2**22), (torch.float32, 100_003)):
            terms = terms_of(job.size, dtype, length)
            expected = ordered_sum(terms, job.communicator.topology.nodes).to(dtype)
            assert_same_bits(allreduce.all_reduce(terms[job.rank].to(job.device)), expected)
        assert "library" not in allreduce.stats()["calls"]
    torch.set_num_threads(1)


@on_ranks(layouts=["1x2", "2x1"], **DIRECT)
def test_every_half_precision_value_is_rounded_as_torch_does(job):
    allreduce = heterps.CustomAllreduce(device=job.device)
    for dtype in DTYPES[1:]:
        every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
        for others in (torch.zeros_like(every), every, every.roll(1), every.roll(5555)):
            for op, by in (("sum", 1), ("mean", 2)):
                found = allreduce.all_reduce(
                    (every, others)[job.rank].to(job.device, copy=True), op
                )
                expected = ((every.float() + others.float()) / by).to(dtype)
                torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@on_ranks(layouts=["1x3", "2x2"], **DIRECT)
def test_only_a_final_overflow_is_one_and_it_reaches_all_ranks(job):
    allreduce = small(job)
    columns = [[6e4, 6e4, -6e4, 0], [6e4, 6e4, 0, 0], [1, 1, -math.inf, 1], [0, math.nan, 0, 0]]
    expected = torch.tensor([6e4, math.inf, -math.inf, math.nan]).half()
    for repeats in (1, 1000, 10_000):
        tensor = torch.tensor(columns)[:, job.rank].half().repeat(repeats).to(job.device)
        found = allreduce.all_reduce(tensor).cpu()
        torch.testing.assert_close(found, expected.repeat(repeats), rtol=0, atol=0, equal_nan=True)


@on_ranks(layouts=["1x3", "2x2"], **DIRECT)
def test_a_view_is_written_and_nothing_around_it(job):
    allreduce = small(job)
    views = [
        lambda t, n: t[1 + job.rank : 1 + job.rank + n],
        lambda t, n: t[: 2 * n : 2],
        lambda t, n: t[8 : 8 + n].view(-1, 3).T,
    ]
    for dtype in DTYPES[:2]:
        for length in (21, 3003, 39_999):
            for view in views:
                whole = torch.full((2 * length + 9,), -7, dtype=dtype, device=job.device)
                expected = whole.clone()
                counting = torch.arange(length).view(view(whole, length).shape) % 100
                view(whole, length).copy_(counting + job.rank)
                view(expected, length).copy_(counting * job.size + sum(range(job.size)))
                allreduce.all_reduce(view(whole, length))
                assert_same_bits(whole, expected)


@on_ranks(**TORCHRUN)
def test_peers_read_a_registered_buffer_where_it_lies(job):
    allreduce, nodes = small(job), job.communicator.topology.nodes
    allreduce.buffer(0)
    buffer = allreduce.buffer((3, 3001), torch.float16)
    assert_same_bits(buffer, torch.zeros(3, 3001, dtype=torch.float16))
    terms = [(10 * part).round() for part in terms_of(job.size, torch.float16, 9003)]
    flat = buffer.view(-1)
    for part, in_place in (
        (slice(None), True),
        (slice(8, 4008), True),
        (slice(4000, None), True),
        (slice(8, 4009), False),
        (slice(3, 4003), False),
    ):
        expected = terms[job.rank].clone()
        expected[part] = ordered_sum(terms, nodes)[part]
        flat.copy_(terms[job.rank])
        before = allreduce.stats()["calls"]
        allreduce.all_reduce(flat[part])
        assert_same_bits(flat, expected)
        (path,) = (name for name, n in allreduce.stats()["calls"].items() if n != before.get(name))
        assert path.endswith("registered") == (in_place and not falls_back(job))
    allreduce.close()
    assert_same_bits(flat, expected)


@on_ranks(layouts=["1x2"], **DIRECT)
def test_a_registered_call_makes_no_copy(job):
    allreduce = small(job)
    window = allreduce._reducer._workspace._window
    areas = window.floats[(allreduce._reducer._workspace._terms[job.rank] - window.address) // 4 :]
    tensors = allreduce.buffer(4096), torch.empty(4096, device=job.device)
    for tensor, copies in zip(tensors, (0, 1), strict=True):
        allreduce.all_reduce(tensor.fill_(1234))
        assert (areas == 1234).sum() == 4096 * copies
        assert (tensor == 2468).all()


@on_ranks(layouts=["1x2", "2x2"], **DIRECT)
def test_a_buffer_that_one_rank_cannot_have_is_refused_on_all(job):
    allreduce = small(job)

    def refuse(*_):
        raise MemoryError("no memory is left")

    with pytest.MonkeyPatch.context() as patch:
        if job.rank == 1:
            patch.setattr(type(backend_for(job.device).runtime), "share", refuse)
        with pytest.raises(heterps.CapacityError, match=r"rank 1 .* no memory is left"):
            allreduce.buffer(10)
    with pytest.raises(heterps.CapacityError):
        allreduce.buffer(2**38)
    with pytest.raises(ValueError, match="over a terabyte"):
        allreduce.buffer((2**32, 2**32))
    with pytest.raises(heterps.PeerError, match=r"buffer\(40 bytes\)"):
        allreduce.buffer(10 + job.rank % 2)
    assert (allreduce.all_reduce(allreduce.buffer(5000).fill_(1)) == job.size).all()


BAD_CALLS = [
    (TypeError, "tensor is a list", lambda ones: ([1.0],)),
    (TypeError, "dtype torch.float64", lambda ones: (ones.double(),)),
    (TypeError, "dtype torch.int64", lambda ones: (ones.long(),)),
    (TypeError, "dense", lambda ones: (ones.to_sparse(),)),
    (ValueError, "is on meta", lambda ones: (ones.to("meta"),)),
    (ValueError, "expanded", lambda ones: (ones.expand(2, -1),)),
    (ValueError, "op='max'", lambda ones: (ones, "max")),
]


@on_ranks(layouts=["1x2", "2x1"], **DIRECT)
def test_bad_input_changes_nothing_and_the_job_goes_on(job):
    allreduce, ones = small(job), torch.ones(5, device=job.device)
    for kind, text, arguments in BAD_CALLS:
        with pytest.raises(kind, match=text):
            allreduce.all_reduce(*arguments(ones))
    if job.device == "cpu":
        with pytest.raises(TypeError if job.rank else heterps.PeerError, match="float64"):
            allreduce.all_reduce(ones.double() if job.rank else ones)
    assert allreduce.all_reduce(ones).tolist() == [2] * 5


DIFFERENCES = {
    "length": lambda allreduce, ones, odd: allreduce.all_reduce(ones[: 9000 - odd]),
    "shots": lambda allreduce, ones, odd: allreduce.all_reduce(ones[: 9000 if odd else 1]),
    "empty": lambda allreduce, ones, odd: allreduce.all_reduce(ones[:odd]),
    "op": lambda allreduce, ones, odd: allreduce.all_reduce(ones, ("sum", "mean")[odd]),
    "dtype": lambda allreduce, ones, odd: allreduce.all_reduce(ones.half() if odd else ones),
    "view": lambda allreduce, ones, odd: allreduce.all_reduce(ones[4 * odd :][:8000]),
}


@on_ranks(devices=["cpu"], **DIRECT)
def test_hosts_that_meet_refuse_different_calls_and_go_on(job):
    allreduce = small(job)
    ones = allreduce.buffer(9000).fill_(1)
    for call in DIFFERENCES.values():
        with pytest.raises(heterps.PeerError, match=r"out of step.* all_reduce\(\w+ of \d+ float"):
            call(allreduce, ones, int(job.rank == 1))
    with pytest.raises(heterps.PeerError, match="sum of 100000 float32"):
        allreduce.all_reduce(torch.ones(100_000 + job.rank % 2))
    assert (allreduce.all_reduce(ones) == job.size).all()


@on_ranks(layouts=["1x3", "2x1"], **DIRECT)
def test_kernels_notice_different_calls_and_write_nothing(job):
    # Between nodes, a library does not survive different lengths.
    for difference in DIFFERENCES if job.layout == "1x3" else ["op", "view"]:
        communicator = job.new_communicator(1000)
        allreduce = heterps.CustomAllreduce(communicator, one_shot_bytes=ONE_SHOT_BYTES)
        ones, allreduce._reducer.uses_rendezvous = allreduce.buffer(9000).fill_(1), False

        def call(allreduce=allreduce, ones=ones, difference=difference):
            DIFFERENCES[difference](allreduce, ones, int(job.rank == 1))
            allreduce.synchronize()

        with pytest.raises(heterps.PeerError, match=r"rank \d reached a barrier of all_reduce\(\)"):
            call()
        assert (ones == 1).all()
        job.communicator.barrier()


@on_ranks(layouts=["1x2"], **DIRECT)
def test_ranks_must_have_the_same_limits(job):
    with pytest.raises(heterps.PeerError, match=r"max_bytes=1000 .* max_bytes=1001"):
        heterps.CustomAllreduce(device=job.device, max_bytes=1000 + job.rank)
    allreduce = heterps.CustomAllreduce(device=job.device, max_bytes=0)
    assert allreduce.all_reduce(torch.ones(1, device=job.device)) == 2
    assert allreduce.stats()["calls"] == {"library": 1}


@on_ranks(layouts=["1x2", "2x2"], **DIRECT)
def test_all_fall_back_if_the_check_at_the_start_finds_a_wrong_sum(job):
    run = Workspace.run

    def spoil(workspace, plan, tensor):
        run(workspace, plan, tensor)
        tensor[-1] += 64 * (job.rank == 1 and tensor.dtype == torch.bfloat16)

    job.patch.setattr(Workspace, "run", spoil)
    with pytest.warns(RuntimeWarning, match=r"on rank 1, .*bfloat16 differed from (gloo|nccl)'s"):
        allreduce = small(job)
    assert allreduce.all_reduce(torch.ones(1, device=job.device).bfloat16()) == job.size
    assert allreduce.stats()["calls"] == {"library": 1}


@on_ranks(layouts=["1x3"], **DIRECT)
def test_all_fall_back_at_once_if_one_link_drops_writes(job):
    runtime = type(backend_for(job.device).runtime)
    attach, number = runtime.attach, itertools.count()

    def misattach(self, handle):  # Rank 1 attaches rank 0's block, and then rank 2's.
        return attach(self, handle) if next(number) % 2 else self.share(2**21)

    if job.rank == 1:
        job.patch.setattr(runtime, "attach", misattach)
    with pytest.warns(RuntimeWarning, match="on rank 0, a write by rank 1 did not arrive"):
        allreduce = small(job)
    assert allreduce.all_reduce(torch.ones(1, device=job.device)) == 3


@pytest.mark.parametrize("ranks", [5, 7, 8, 9])
@pytest.mark.filterwarnings("ignore:peer memory does not work")
def test_a_node_may_have_eight_ranks_and_falls_back_beyond(ranks, threads):
    threads(1)

    def body(communicator):
        allreduce = heterps.CustomAllreduce(communicator, one_shot_bytes=100)
        tensors = [torch.arange(length) * 1.0 + communicator.rank for length in (3, 10_001)]
        means = [allreduce.all_reduce(tensor, "mean") for tensor in tensors]
        return means, allreduce.stats()["fallback"]

    for means, fallback in on_local_ranks(ranks, torch.device("cpu"), body, 120):
        assert_same_bits(means, [torch.arange(len(part)) + (ranks - 1) / 2 for part in means])
        assert fallback == ("on rank 0, the node has more than 8 ranks" if ranks > 8 else None)


@pytest.mark.filterwarnings("ignore:peer memory does not work")
@pytest.mark.parametrize(
    ("gpus", "nvlinks", "apart"),
    [("abc", ["ab", "ac"], "b to c"), ("abc", ["ab", "ac", "bc"], None), ("aab", [], None)],
)
def test_past_two_gpus_the_library_adds_unless_nvlink_joins_all(monkeypatch, gpus, nvlinks, apart):
    def supports(a, b, capability):
        return "NVLINK" not in capability or a + b in nvlinks

    def body(communicator):
        own.gpu = gpus[communicator.rank]
        allreduce = heterps.CustomAllreduce(communicator, max_bytes=1024)
        return allreduce.all_reduce(torch.ones(1)).item(), allreduce.stats()

    own = threading.local()
    monkeypatch.setattr("heterps.comm.dense.reducer.gpu_id", lambda _: own.gpu)
    monkeypatch.setattr("heterps.comm.job.discovery._supports", supports)
    reason = apart and f"on rank 0, the node has 3 GPUs, and no NVLink joins {apart}"
    for total, stats in on_local_ranks(3, torch.device("cpu"), body, 120):
        assert (total, stats["fallback"]) == (3, reason)
        assert stats["calls"] == {"library" if apart else "one_shot": 1}


@on_ranks(layouts=["1x2"], **DIRECT)
def test_autograd_learns_of_the_write_and_inference_mode_is_no_obstacle(job):
    with torch.inference_mode():
        allreduce = small(job)
        made_there = torch.ones(2, 40_000, device=job.device)
        buffer = allreduce.buffer(4)
    for tensor in (made_there[0, :4], made_there[:, 9], made_there[1, 10:], buffer.fill_(1)):
        assert (allreduce.all_reduce(tensor) == 2).all()
    for length in (4, 40_000):
        leaf = torch.ones(length, device=job.device, requires_grad=True)
        loss = (leaf * leaf).sum()
        assert (allreduce.all_reduce(leaf) == 2).all()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@on_ranks(devices=["cuda"], layouts=["1x2"], **DIRECT)
def test_calls_on_two_streams_keep_their_order(job):
    allreduce, streams = small(job), [torch.cuda.Stream() for _ in range(2)]
    lengths = [3000] * 19 + [MAX_BYTES]
    tensors = [
        torch.full((size,), n + job.rank + 0.0, device="cuda") for n, size in enumerate(lengths)
    ]
    torch.cuda.synchronize()
    for number, tensor in enumerate(tensors):
        with torch.cuda.stream(streams[number % 2]):
            torch.cuda._sleep(10**7 * (number % 2 == job.rank))
            allreduce.all_reduce(tensor)
    allreduce.synchronize()
    assert [part.unique().tolist() for part in tensors] == [[2 * n + 1] for n in range(20)]


@on_ranks(devices=["cuda"], layouts=["1x2"], **DIRECT)
def test_what_goes_through_gloo_is_not_captured(job):
    allreduce, large = small(job), torch.ones(MAX_BYTES, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        allreduce.all_reduce(large[:9])
        with pytest.raises(heterps.StateError, match="gloo, which cannot be captured"):
            allreduce.all_reduce(large)
        with pytest.raises(heterps.StateError, match=r"buffer\(\) cannot be captured"):
            allreduce.buffer(1)
    graph.replay()
    assert allreduce.all_reduce(large)[8:10].tolist() == [4, 2]


@on_ranks(layouts=["1x2"], **DIRECT)
def test_closed_ones_do_not_pile_up(job):
    def held():
        gc.collect()
        job.communicator.barrier()
        return len(os.listdir("/proc/self/fd"))

    counts, closed = [], []
    for _ in range(4):
        with small(job) as allreduce:
            allreduce.all_reduce(allreduce.buffer(5000))
        closed.append(allreduce)
        counts.append(held())
    assert counts[-1] <= counts[0]
    allreduce.close()
    with pytest.raises(heterps.StateError, match="closed"):
        allreduce.all_reduce(torch.ones(1, device=job.device))


@on_ranks(layouts=["1x3"], **DIRECT)
def test_a_rank_may_close_while_its_peers_still_read_its_terms(job):
    for number in range(6):
        with small(job) as allreduce:
            tensor = torch.full((1000,), number + job.rank + 0.0, device=job.device)
            time.sleep(0.05 * (number % 3 == job.rank))
            allreduce.all_reduce(tensor)
        assert (tensor == 3 * number + 3).all()


@on_ranks(layouts=["1x2"], **DIRECT)
def test_memory_is_freed_only_once_every_rank_has_unmapped_it(job):
    allreduce = small(job)
    allreduce.buffer(9)
    workspace = allreduce._reducer._workspace
    blocks = [weakref.ref(window.own) for window in (workspace._window, *workspace._buffers)]
    del workspace
    for closing in range(2):
        if job.rank == closing:
            allreduce.close()
        small(job)
        assert [block() is None for block in blocks] == [closing == 1] * 2


@on_ranks(layouts=["1x2"], **DIRECT)
def test_closing_raises_a_failure_that_no_call_has_raised(job):
    for communicator_first in (False, True):
        allreduce = heterps.CustomAllreduce(communicator := job.new_communicator(120))
        job.communicator.barrier()
        allreduce._reducer._fault._mirror.words[0] = rank_7_was_late(BarrierKind.ALL_REDUCE)
        if communicator_first:
            communicator.close()
        with pytest.raises(heterps.PeerError, match="rank 7 did not reach"):
            allreduce.close()


@on_ranks(layouts=["1x2"], **DIRECT)
def test_a_lazily_negated_tensor_keeps_its_sign(job):
    minus_one = torch.tensor([1j], device=job.device).conj().imag
    assert small(job).all_reduce(minus_one if job.rank else minus_one.clone()) == -2


def test_one_that_was_built_before_the_job_is_refused_in_it(monkeypatch):
    allreduce = heterps.CustomAllreduce(device="cpu")
    monkeypatch.setattr("heterps.comm.dense.allreduce.job_size", lambda: 2)
    with pytest.raises(heterps.StateError, match="built before the process group"):
        allreduce.all_reduce(torch.ones(1))


def test_alone_a_sum_is_the_tensor_itself(device):
    allreduce, values = heterps.CustomAllreduce(device=device), drawn(0, torch.float16, 3, 5)
    assert_same_bits(allreduce.all_reduce(misaligned(values.to(device), 1), "mean"), values)
    assert_same_bits(allreduce.buffer((2, 3)), torch.zeros(2, 3))
    allreduce.synchronize()
    assert allreduce.stats() == {"calls": {}, "buffer_bytes": 0, "fallback": None}
    with pytest.raises(TypeError, match="cannot be pickled or copied"):
        copy.deepcopy(allreduce)


@pytest.mark.parametrize(
    ("kind", "text", "make"),
    [
        (ValueError, "max_bytes=-1", lambda: heterps.CustomAllreduce(max_bytes=-1)),
        (ValueError, "max_bytes=2147483648", lambda: heterps.CustomAllreduce(max_bytes=2**31)),
        (TypeError, "one_shot_bytes=1.5", lambda: heterps.CustomAllreduce(one_shot_bytes=1.5)),
        (TypeError, "group='world'", lambda: heterps.CustomAllreduce("world")),
        (ValueError, "shape=-1", lambda: heterps.CustomAllreduce().buffer((2, -1))),
        (TypeError, "dtype=torch.int32", lambda: heterps.CustomAllreduce().buffer(1, torch.int32)),
    ],
)
def test_a_bad_setting_is_named(kind, text, make):
    with pytest.raises(kind, match=text):
        make()


@given(
    rows=st.integers(0, 3000),
    hidden=st.integers(1, 16384),
    normed=st.booleans(),
    dtype=st.sampled_from(DTYPES),
    most_channels=st.integers(1, 96),
    owners=st.integers(1, 8),
    spare=st.integers(0, 1000),
)
def test_spans_cover_a_message_and_its_sums_fit(
    rows, hidden, normed, dtype, most_channels, owners, spare
):
    message = Message(rows * hidden, dtype, hidden * normed)
    cut = Cut.of(message, most_channels, owners)
    assert 1 <= cut.channels <= most_channels
    assert (cut.channels - 1) * cut.span < max(message.packs, 1) <= max(cut.channels * cut.span, 1)
    assert not normed or cut.span % message.row_packs == 0
    assert cut.span <= cut.share * owners
    assert cut.slots <= Cut.most_slots(message.packs + spare, most_channels, owners)
