"""`heterps serve --dtype`."""

import copy

import pytest
import torch
from servers import Server, assert_bits, refusal_at_start, until, version_of
from small_rows import as_read

import heterps
from heterps import TableConfig, rules
from heterps.checkpoint.reader import open_checkpoint
from heterps.serving import memory
from heterps.serving.catalog import Catalog
from heterps.table.quantize import ROW_DTYPES


def as_served(model, dtype):
    """The model in float32, with the values that a server of that dtype reads."""
    served, state = copy.copy(model), model.emb.state_dict()
    for name in (name for name in state if name.endswith(".vector")):
        state[name] = as_read(state[name].float(), ROW_DTYPES[dtype])
    tables = [TableConfig(**vars(table) | {"dtype": torch.float32}) for table in model.TABLES]
    served.emb = heterps.EmbeddingBagCollection(tables, device=model.device).eval()
    served.emb.load_state_dict(state)
    served.comm = served.emb.comm
    return served


@pytest.mark.parametrize(("dtype", "ranks"), [("int8", 1), ("int4", 2), ("bfloat16", 1)])
def test_every_way_of_reading_gives_the_converted_rows_and_exact_clicks(trained, dtype, ranks):
    with Server(trained.path, "--dtype", dtype, device=trained.device, ranks=ranks) as server:
        as_served(trained, dtype).check(server.client())
        assert f"holding the rows as {dtype}" in server.log


def test_rows_in_all_tiers_take_deltas_and_reloads(tmp_path, device):
    (watched := tmp_path / "watched").mkdir()
    comm = heterps.HeterComm([TableConfig("t", 195)], device="cpu")
    keys, values = torch.arange(30_000) * 7, torch.randn(30_000, 195)
    comm.build_ps("t", keys, values)
    heterps.save(watched / "base", comm)
    budgets = "--device-memory", "1MB", "--host-memory", "5MB", "--disk", tmp_path / "disk"
    with Server(watched, "--watch", watched, "--dtype", "int8", *budgets, device=device) as server:
        for name, save in (("delta", heterps.save_delta), ("full", heterps.save)):
            values[::3] = torch.randn(10_000, 195)
            comm.build_ps("t", keys[::3], values[::3])
            save(watched / name, comm)
            server.wait_to_serve(watched / name)
            for some in (torch.randint(30_000, (500,)), torch.arange(30_000)):
                found, _ = server.client().find("t", keys[some])
                assert_bits(found, as_read(values[some], torch.int8))
            scores = (values[:2].double() @ as_read(values, torch.int8).double().T).topk(9)
            found_scores, found_keys = server.client().top_k("t", values[:2], 9)
            assert_bits(found_keys, keys[scores.indices])
            torch.testing.assert_close(found_scores, scores.values.float())
        assert any(file.stat().st_size for file in (tmp_path / "disk").glob("*/*"))


def test_an_overflow_of_float16_is_refused_and_the_old_version_stays(tmp_path):
    comm = heterps.HeterComm([TableConfig(name, 1) for name in "ab"], device="cpu")
    comm.build_ps("a", torch.tensor([1]), torch.tensor([[0.1]]))
    heterps.save(base := tmp_path / "base", comm)
    with Server(base, "--watch", tmp_path, "--dtype", "float16") as server:
        comm.build_ps("a", torch.tensor([1]), torch.tensor([[2.0]]))
        comm.build_ps("b", torch.tensor([1]), torch.tensor([[-7e4]]))
        for count, save in enumerate((heterps.save_delta, heterps.save), 1):
            save(tmp_path / str(count), comm)
            until(lambda: server.log.count("overflow float16; use the dtype bfloat16") >= count)  # noqa: B023
            assert server.version == version_of(base)
            assert server.client().find("a", [1])[0].item() == torch.tensor(0.1).half().item()


def test_a_writable_server_refuses_a_dtype(counter):
    assert "over the exact ones" in refusal_at_start(counter, "--writable", "--dtype", "int8")


def test_the_memory_check_counts_the_small_rows(tmp_path, monkeypatch):
    comm = heterps.HeterComm([TableConfig("t", 64, rule=rules.SGD())], device="cpu")
    comm.pull_sparse("t", torch.arange(1000))
    heterps.save(tmp_path, comm)
    with open_checkpoint(tmp_path) as saved:
        buffers = sum(file.bytes for file in saved.manifest.files())
        monkeypatch.setattr(memory, "free_bytes", lambda: buffers + 1000 * 120)
        memory.require_free(saved.manifest, Catalog(saved, "all", False, torch.int8), {}, 1, 1)
        with pytest.raises(heterps.CapacityError):
            memory.require_free(saved.manifest, Catalog(saved, "all", False), {}, 1, 1)
