"""A copy from `for_inference` gives what the live model gives in `eval()`."""

import copy
import threading
from pickle import dumps, loads

import pytest
import torch
from every_form import FEATURES, KEYS, KNOWN, UNKNOWN, EveryForm, inputs, other_sizes
from helpers import ClickModel, click_batch, train
from jobs import on_ranks
from tier_helpers import storage_over, tiers
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import heterps
from heterps.table.quantize import dequantize, quantize


def table_of(keys, vectors, **options):
    table = heterps.Embedding(vectors.shape[1], name="item", device=vectors.device, **options)
    table.comm.build_ps("item", keys, vectors)
    return table.eval()


def stored_bytes(module):
    return sum(buffer.nbytes for buffer in module.buffers())


def test_every_module_pooling_and_form_of_input_gives_the_live_result(device):
    model = EveryForm(device)
    copied = heterps.for_inference(model.train())
    assert (model.training, copied.training, list(copied.parameters())) == (True, False, [])
    model.eval()
    for given in other_sizes(device):
        assert_close(copied(*given), model(*given))
    assert_close(copied(*inputs(5)), model(*inputs(5)))  # From the host.
    assert_close(copied.user(KNOWN[4]), model.user(KNOWN[4]))
    assert copied.user.sorted_tables[0] is copied.bags.sorted_tables[0]


def test_a_keyed_jagged_tensor_and_the_weight_of_an_unknown_key(device):
    class Jagged:
        keys = FEATURES.copy
        values = torch.tensor([UNKNOWN, 1] * len(FEATURES)).clone
        lengths = torch.full((len(FEATURES),), 2).clone
        weights_or_none = torch.tensor([torch.inf, 0.5] * len(FEATURES)).clone

    bags = EveryForm("cpu").bags  # A GPU's kernels multiply the unknown key's zeros by its weight.
    found = heterps.for_inference(bags).to(device)(Jagged()).to_dict()
    assert_close(found, bags(Jagged()).to_dict(), check_device=False)


def test_the_search_finds_every_key_in_tables_of_each_size(device):
    configs = [heterps.TableConfig(f"of{size}", 1) for size in (3, 0, 1, 2, 4, 5, 16, 17, 7)]
    for count in range(1, len(configs) + 1):
        bags = heterps.EmbeddingBagCollection(configs[:count], device=device)
        batch = {config.name: torch.arange(2 * int(config.name[2:]))[1::2] for config in configs}
        for config in configs[:count]:
            bags.comm.pull_sparse(config.name, batch[config.name])
        batch = dict.fromkeys(batch, torch.arange(-1, 36))
        assert torch.equal(heterps.for_inference(bags)(batch).values(), bags.eval()(batch).values())


@pytest.mark.parametrize(
    ("dtype", "row_bytes"),
    [(None, 256), (torch.float16, 128), (torch.bfloat16, 128), (torch.int8, 72), ("int4", 40)],
)
def test_small_rows_have_their_formats_values_and_sizes(device, dtype, row_bytes):
    keys, vectors = torch.arange(1000), torch.randn(1000, 64, device=device)
    copied = heterps.for_inference(table_of(keys, vectors), dtype=dtype)
    if bits := {torch.int8: 8, "int4": 4}.get(dtype):
        expected = dequantize(*quantize(vectors, bits), 64, bits)
        assert (expected - vectors).abs().max() < 10 / 2 ** (bits + 1)
    else:
        expected = vectors.to(dtype or torch.float32).float()
    assert torch.equal(copied(keys), expected)
    assert not copied(keys + 1000).any()
    assert stored_bytes(copied) // 1000 == row_bytes + 8  # With its key.


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, "int4"])
def test_keys_with_no_row_read_the_unknown_row_of_the_latest_state(device, dtype):
    options, keys = {"unknown_key": 5, "padding_key": -1}, torch.tensor([5, 9, -1])
    copied = heterps.for_inference(table_of(keys[1:2], torch.ones(1, 4), **options), dtype=dtype)
    assert copied(keys).any(1).tolist() == [False, True, False]
    later = table_of(torch.tensor([2, 5]), torch.randn(2, 4, device=device), **options)
    copied.load_state_dict(heterps.for_inference(later, dtype=dtype).state_dict())
    unknown, missing, padding = copied(keys)
    assert_close(unknown, later(keys)[0].to(unknown), atol=0.3, rtol=0)
    assert torch.equal(missing, unknown)
    assert not padding.any()


def test_bad_arguments_and_values_that_overflow_are_refused():
    table = table_of(torch.arange(1), torch.tensor([[1e5]]))
    with pytest.raises(ValueError, match=r"'item' .* overflow float16; use the dtype bfloat16"):
        heterps.for_inference(table, dtype=torch.float16)
    with pytest.raises(ValueError, match=r"dtype=torch\.int32 must be"):
        heterps.for_inference(table, dtype=torch.int32)
    with pytest.raises(TypeError, match="pass a torch module"):
        heterps.for_inference(table.comm)


def test_bad_batches_are_refused(device):
    copied, keys = heterps.for_inference(ClickModel(device)), torch.arange(3)
    good = {"user": keys[:2], "item": (keys, torch.tensor([1, 2])), "history": keys[:2]}
    copied(good)
    for lengths in [1, 1], [4, -1], [-(2**63), 3 - 2**63]:
        with pytest.raises(heterps.BatchError, match="did not add up"):
            copied(good | {"item": (keys, torch.tensor(lengths))})
    cancelling = {"item": (keys, torch.tensor([1, 1])), "history": (keys, torch.tensor([2, 2]))}
    for batch, message in (
        (good | cancelling, "did not add up"),
        (heterps.SparseBatch(list(good), keys, torch.tensor([2**63 - 1] * 2 + [5])), "not add up"),
        (heterps.SparseBatch(["item"], keys, torch.tensor([3])), "lacks the feature 'user'"),
        ({"user": keys}, "lacks the feature 'item'"),
        (good | {"history": keys}, "give every feature the same number"),
    ):
        with pytest.raises(ValueError, match=message):
            copied(batch)


@pytest.mark.parametrize("dtype", [None, "int4"])
def test_a_cast_sets_the_outputs_dtype_and_a_move_takes_the_rows(device, dtype):
    table = table_of(KNOWN, torch.randn(len(KNOWN), 5), output_dtype=torch.bfloat16)
    copied = heterps.for_inference(table, dtype=dtype)
    assert copied(KEYS).dtype == copied.output_dtype == torch.bfloat16
    expected = copied.float()(KEYS).to(device)
    assert_close(copied.to(device, torch.float16)(KEYS), expected.half())
    assert torch.equal(copied.type(torch.bfloat16).float()(KEYS), expected)
    assert copied.device.type == device


def test_a_copy_is_pickled_and_its_state_loads_into_one_with_other_rows(device):
    model, batch = ClickModel(device), click_batch(0, device)
    empty = heterps.for_inference(model)
    train(model, optimizer := model.optimizer(), range(2))
    copied, expected = heterps.for_inference(model), model.eval()(batch)
    train(model.train(), optimizer, range(2))
    assert not torch.allclose(empty(batch), expected)
    empty.load_state_dict(copied.state_dict())
    for each in copied, loads(dumps(copied)), copy.deepcopy(copied), empty:
        assert_close(each(batch), expected)
    with pytest.raises(ValueError, match="with the same dtype"):
        empty.load_state_dict(heterps.for_inference(model, dtype="int4").state_dict())


def test_a_state_is_matched_to_a_copys_tables_by_name():
    def copy_of(names):
        tables = [heterps.TableConfig(name, 2) for name in names]
        bags = heterps.EmbeddingBagCollection(tables, device="cpu")
        bags(dict.fromkeys(names, torch.arange(3)))
        return heterps.for_inference(bags)

    first, second, batch = copy_of("abc"), copy_of("bca"), dict.fromkeys("abc", torch.arange(3))
    expected = first(batch).to_dict()
    for source, target in (first, second), (second, first):
        target.load_state_dict(source.state_dict())
        assert_close(target(batch).to_dict(), expected)
    with pytest.raises(ValueError, match="with the same tables"):
        copy_of("abd").load_state_dict(first.state_dict())


def test_an_unpooled_output_outlasts_its_batch_and_is_exported_by_feature():
    each = heterps.EmbeddingCollection([heterps.TableConfig("a", 2)], device="cpu")
    batch = heterps.SparseBatch(["a"], torch.arange(3), torch.tensor([1, 2]))
    expected = each(batch)["a"].to_padded(2)
    copied = heterps.for_inference(each)
    outputs = [copied(batch)]
    copied.register_forward_hook(lambda module, given, output: output.to_dict())
    for strict in False, True:
        outputs.append(torch.export.export(copied, (batch,), strict=strict).module()(batch))
    batch.lengths().copy_(torch.tensor([3, 0]))
    for output in outputs:
        assert output["a"].lengths().tolist() == [1, 2]
        assert torch.equal(output["a"].to_padded(2), expected)


def test_a_cuda_graph_holds_a_copy(gpu):
    model, batch = ClickModel(gpu), click_batch(0, gpu)
    train(model, model.optimizer(), range(2))
    copied, graph = heterps.for_inference(model), torch.cuda.CUDAGraph()
    with torch.no_grad():
        copied(batch)
        with torch.cuda.graph(graph):
            found = copied(batch)
    batch["item"].copy_(batch["user"])
    graph.replay()
    assert_close(found, model.eval()(batch))


def test_rows_come_from_every_tier(device, tmp_path):
    keys, vectors = torch.arange(4000) * 2**45, torch.randn(4000, 128, device=device)
    table = table_of(keys, vectors, storage=storage_over("host+disk", tmp_path))
    assert all(tiers(table, "rows").values())
    assert torch.equal(heterps.for_inference(table)(keys), vectors)


def test_tables_and_dense_weights_are_of_one_step_while_another_thread_trains(device):
    options = {"rule": heterps.rules.SGD(lr=1), "init": heterps.Constant(), "device": device}
    model = torch.nn.ModuleList(heterps.Embedding(1, name=name, **options) for name in "ab")
    model.dense = torch.nn.Parameter(torch.zeros(1, device=device))
    optimizer = heterps.Optimizer(model, dense=torch.optim.SGD([model.dense], lr=1))
    key, stop, seen = torch.tensor(7), threading.Event(), set()

    def keep_training():
        while not stop.is_set():
            (model[0](key) + model[1](key) + model.dense).backward()
            optimizer.step()
            optimizer.zero_grad()

    (thread := threading.Thread(target=keep_training)).start()
    try:
        while len(seen) < 30 and thread.is_alive():
            copied = heterps.for_inference(model)
            assert copied[0](key) == copied[1](key) == copied.dense
            seen.add(copied.dense.item())
    finally:
        stop.set()
        thread.join()
    assert len(seen) == 30


@on_ranks(layouts=["2x1"], routes=["direct"], launchers=["torchrun"])
def test_one_rank_copies_all_ranks_rows_under_ddp_and_fsdp2(job):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    plain, sharded = ClickModel(job.device), ClickModel(job.device)
    mesh = init_device_mesh(job.device, (job.size,))
    fully_shard(sharded, mesh=mesh, ignored_params=set(sharded.emb.parameters()))
    batch = click_batch(0, job.device)
    for model, wrapped in (plain, DistributedDataParallel(plain)), (sharded, sharded):
        model.job = job.communicator
        optimizer = model.optimizer()
        wrapped(click_batch(job.rank, job.device)).sum().backward()
        optimizer.step()
        if model is sharded:
            with pytest.raises(heterps.StateError, match=r"unshard\(\)"):
                heterps.for_inference(model)
            model.unshard()
        copied = heterps.for_inference(wrapped) if job.rank == 1 else None
        with torch.no_grad():
            expected = model.eval()(batch)
        if copied is not None:
            assert type(copied) is ClickModel
            assert copied.state_dict().keys() > {"top.weight"}
            assert_close(copied(batch), expected)
