from pathlib import Path

import pytest
import torch
from commands import refusal, report, row, succeed, tables, train, trained, vectors
from helpers import run_python

import heterps
from heterps import TableConfig, rules


def test_the_summary_gives_each_table_and_the_sizes():
    config = TableConfig("t", 5, rule=rules.Adam(), dtype=torch.bfloat16, admit_after=2)
    emb = heterps.EmbeddingBagCollection([config], device="cpu")
    train(emb.comm, config, [1, 1, 2, 2, 3])
    emb.comm.set_lr("t", 0.25)
    heterps.save("a", torch.nn.ModuleList([emb, torch.nn.Linear(100, 10)]))
    found = report("inspect", "a")
    assert [found[name] for name in ("kind", "parents", "world_size", "version")] == [
        "full",
        [],
        1,
        1,
    ]
    assert found["bytes"] == sum(path.stat().st_size for path in Path("a").glob("parts-*/*"))
    assert 4040 < found["dense_bytes"] < 5000
    cells = succeed("inspect", "a").out.splitlines()[-1].split()
    size = f"{found['tables'][0]['bytes']:,}"
    assert cells == ["t", "5", "bfloat16", "Adam", "0.25", "1", "2", "1", size]


def test_a_row_comes_with_its_state_by_name():
    comm = tables(TableConfig("t", 2, rule=rules.Adam(betas=(0.5, 0.75)), ttl_steps=9))
    comm.push_sparse("t", torch.tensor([-2]), torch.tensor([[2.0, -4.0]]))
    heterps.save("a", comm)
    for spelling in ("-2", 2**64 - 2, "0xFFFFFFFFFFFFFFFE"):
        found = row("a", spelling)["row"]
        assert torch.equal(torch.tensor([found.pop("vector")]), vectors(comm, [-2]))
        assert found == {"m": [1, -2], "v": [1, 4], "step": 1, "last_step": 1, "count": 1}
    assert "m          [1.0, -2.0]" in succeed("inspect", "a", "--key", -2).out


@pytest.mark.parametrize("optimizer", ["adagrad", "adam", "shared_adam"])
def test_a_ctr_row_comes_with_its_statistics(optimizer):
    comm = tables(config := TableConfig("t", 2, rule=rules.Ctr(optimizer=optimizer)))
    train(comm, config, [4], show=12, click=2)
    comm.end_day()
    heterps.save("a", comm)
    found = row("a", 4)["row"]
    expected = {"show": 12, "click": 2, "score": 3, "delta_score": 3, "unseen_days": 1}
    expected |= (
        {"embedx_q": 0} if optimizer == "adagrad" else {"embed_w_p1": 0.81, "embedx_p1": 0.9}
    )
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert (found["has_embedx"], found["vector"][1:]) == (0, [0, 0])


def test_a_key_with_no_row_is_absent_waiting_or_removed():
    comm = tables(config := TableConfig("t", 2, admit_after=2))
    train(comm, config, [1, 1, 2, 2, 3])
    heterps.save("a", comm)
    comm.erase("t", torch.tensor([1]))
    heterps.save_delta("d", comm)
    heterps.save("b", comm)
    asked = [("a", 3), ("a", 9), ("d", 1), ("d", 2), ("b", 1)]
    statuses = [row(*question)["status"] for question in asked]
    assert statuses == ["waiting", "absent", "removed", "unchanged", "absent"]
    assert row("a", 3)["row"]["count"] == 1
    delta = report("inspect", "d")
    assert delta["parents"] == [report("inspect", "a")["id"]]
    assert [delta["tables"][0][name] for name in ("rows", "removals", "live_rows")] == [0, 1, 1]
    assert succeed("inspect", "d").out.split()[-2:] == ["1", "1"]


def test_names_are_shown_as_they_are_but_for_control_characters():
    trained("a", TableConfig("[bold]用户[/]", 1), TableConfig("a\x1b[2J\nb", 1))
    for command in (["inspect", "a"], ["inspect", "a", "--key", 7], ["diff", "a", "a"]):
        out = succeed(*command).out
        assert "[bold]用户[/]" in out
        assert r"'a\x1b[2J\nb'" in out


def test_bad_arguments_of_inspect_are_refused():
    trained("a")
    for key in ("x", "1.5", "", 2**64, -(2**63) - 1):
        assert "is not a key" in refusal("inspect", "a", "--key", key)
    assert "no table 'u'; choose from ['t']" in refusal("inspect", "a", "--table", "u")
    assert "there is no checkpoint at b" in refusal("inspect", "b")


def test_commands_that_need_no_parquet_do_not_load_pyarrow():
    code = "import heterps.cli; print('pyarrow' in sys.modules)"
    assert run_python(code) == "False\n"
