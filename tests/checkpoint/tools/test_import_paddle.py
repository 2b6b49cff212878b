import gzip
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import loaded, refusal, report, row, succeed, vectors

from heterps import TableConfig, rules

LONG = "1001 0 4.2 120 9 0.031 0.8 7 2 0.05 0.012 -0.004"
SHORT = "2002 3 0.3 3 0 -0.002 0.01 7 2"

# The states of embed_w and of an embedx of dim 2.
STATES = {
    "adagrad": ([0.8], [0.05]),
    "adam": ([0.3, 0.2, 0.81, 0.998], [0.1, -0.4, 0.5, 0.6, 0.729, 0.997]),
    "shared_adam": ([0.3, 0.2, 0.81, 0.998], [-0.4, 0.5, 0.729, 0.997]),
}


def write(*lines, path="part-0"):
    data = "".join(f"{line}\n" for line in lines).encode()
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(gzip.compress(data) if path.endswith(".gz") else data)
    return path


def line(key, slot=7, dim=2):
    return f"{key} 0 0 1 0 {key} 0 {slot} {dim}"


def shapes(path):
    return {
        table["name"]: (table["dim"], table["rows"]) for table in report("inspect", path)["tables"]
    }


def paddles_step(optimizer, weights, state, gradient):
    """In Paddle's own signs: it pushes the negative gradient, and adds the step."""
    pushed, state = -np.array(gradient), np.array(state)
    if optimizer == "adagrad":
        return weights + 0.05 * np.sqrt(3 / (3 + state[0])) * pushed
    (m, v), (p1, p2) = np.split(state[:-2], 2), state[-2:]
    m, v = 0.9 * m + 0.1 * pushed, 0.999 * v + 0.001 * pushed**2
    return weights + 0.001 * np.sqrt(1 - p2) / (1 - p1) * m / (np.sqrt(v) + 1e-8)


def test_each_field_finds_its_place():
    succeed("import", write(LONG, SHORT.replace("2002", str(2**64 - 1))), "a")
    names = ("unseen_days", "delta_score", "show", "click", "embed_w_q", "embedx_q", "has_embedx")
    long, short = (row("a", key, "slot_7")["row"] for key in (1001, -1))
    assert [long[name] for name in names] == [0, 4.2, 120, 9, 0.8, 0.05, 1]
    assert [short[name] for name in names] == [3, 0.3, 3, 0, 0.01, 0, 0]
    assert (long["vector"], short["vector"]) == ([0.031, 0.012, -0.004], [-0.002, 0, 0])


@pytest.mark.parametrize("optimizer", STATES)
def test_the_next_step_is_the_one_that_paddle_would_take(optimizer, small_pieces):
    of_w, of_x = STATES[optimizer]
    head = " ".join(map(str, [0, 4.2, 120, 9, 0.031, *of_w, 7, 2]))
    long = " ".join(map(str, [9, head, *of_x, 0.012, -0.004]))
    succeed("import", write(*(f"{key} {head}" for key in range(9)), long), "a", "--name", "t")
    comm = loaded("a", TableConfig("t", 2, rule=rules.Ctr(optimizer=optimizer)))
    counts = {"show": torch.ones(1), "click": torch.zeros(1)}
    comm.push_sparse("t", torch.tensor([9]), torch.tensor([[0.5, -0.25, 2.0]]), **counts)
    expected = [
        *paddles_step(optimizer, [0.031], of_w, [0.5]),
        *paddles_step(optimizer, [0.012, -0.004], of_x, [-0.25, 2.0]),
    ]
    np.testing.assert_allclose(vectors(comm, [9])[0, -3:], expected, rtol=1e-5)


def test_the_two_adams_need_a_long_line_or_a_flag():
    write("5 0 0 1 0 0.1 0.3 0.2 0.81 0.998 7 2")
    assert "fit adam and shared_adam alike" in refusal("import", "part-0", "a")
    settings = ["--set", "lr=0.5", "--set", "embedx_betas=0.5,0.75"]
    assert not succeed("import", "part-0", "a", "--optimizer", "shared_adam", *settings).err
    found = row("a", 5, "slot_7")["row"]
    assert [found[f"embedx_{name}"] for name in ("m", "v", "p1", "p2")] == [0, 0, 0.5, 0.75]
    assert report("inspect", "a")["tables"][0]["rule"]["lr"] == 0.5


def test_adagrads_long_line_is_not_taken_for_adams_short_one():
    succeed("import", write("1 0 0 99 9 0.1 0.8 0 2 0.05 10 10"), "a")
    assert shapes("a") == {"slot_0": (2, 1)}


def test_slots_are_tables_unless_they_are_merged(small_pieces):
    write(*(line(key, slot=key % 3) for key in range(30)), path="model/000/part-000-00000.gz")
    write(line(50, slot=9, dim=4), path="model/000/part-000-00001")
    write(path="model/000/part-000-00002.gz")
    succeed("import", "model", "a")
    assert shapes("a") == {
        "slot_0": (2, 10),
        "slot_1": (2, 10),
        "slot_2": (2, 10),
        "slot_9": (4, 1),
    }
    done = succeed("import", "model", "b", "--merge", "ad=0,2", "--name", "t", "--skip-slot", 9)
    assert "left out 1 row of slot 9" in done.err
    comm = loaded("b", *(TableConfig(name, 2, rule=rules.Ctr()) for name in ("ad", "t")))
    keys = [key for key in range(30) if key % 3 != 1]
    assert vectors(comm, keys, "ad")[:, -3].tolist() == keys
    assert "need one dim" in refusal("import", "model", "c", "--name", "t")
    write("0.5", path="model/001/part-000")
    assert "different tables of Paddle's" in refusal("import", "model", "c")


def test_rows_that_paddle_never_trained_need_a_decision():
    write(line(1), line(2, slot=-1, dim=-1), line(0))
    assert "part-0, line 2: its dim is -1" in refusal("import", "part-0", "a")
    succeed("import", "part-0", "a", "--unset-dim", 2, "--name", "t", "--padding-key", 0)
    assert shapes("a") == {"t": (2, 2)}


def test_white_space_and_line_ends_make_no_difference():
    succeed("import", write(LONG, SHORT), "a")
    tabbed = SHORT.replace(" ", "\t ")
    Path("typed").write_bytes(f"\ufeff{LONG} \r\n\r\n {tabbed}".encode())
    succeed("import", "typed", "b")
    assert report("diff", "a", "b")["equal"]


@pytest.mark.parametrize("before", [0, 20])
@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (LONG.rsplit(" ", 1)[0], "its 11 fields cannot be a row"),
        (SHORT.replace(" 7 ", " 7.5 "), "a whole slot and dim"),
        (LONG.replace("0.031", "0,031"), "'0,031' is not a number"),
        (LONG.replace("0.031", "-nan"), "'-nan' is not finite"),
        (LONG.replace("0.031", "1e39"), "too large for torch.float32"),
        (LONG.replace("1001", str(2**64)), "is not a key"),
        (LONG.replace("1001", "1.8e+19"), "is not a key"),
        (LONG.replace("1001", "2002"), "already has key 2002"),
    ],
)
def test_a_bad_line_is_named(bad, problem, before, small_pieces):
    path = write(*map(line, range(before)), "", bad, SHORT, path="part-0.gz")
    message = refusal("import", path, "a")
    assert f"part-0.gz, line {before + 2}" in message
    assert problem in message


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (["--optimizer", "adam"], "12 or 14 + 3 * dim for adam"),
        (["--optimizer", "sgd"], "must be one of"),
        (["--set", "rate=1"], "names no setting"),
        (["--set", "lr=fast"], "must be like"),
        (["--set", "lr=-1"], "lr=-1.0 must be"),
        (["--merge", "7,8"], "a name and its slots"),
        (["--merge", "a=7", "--merge", "b=7"], "in two tables"),
        (["--name", ""], "its name is empty"),
        (["--skip-slot", 7], "no rows to import"),
    ],
)
def test_bad_options_of_a_paddle_import_are_refused(options, problem):
    assert problem in refusal("import", write(LONG), "a", *options)


def test_files_that_are_not_whole_text_are_refused():
    Path("short").write_bytes(gzip.compress(LONG.encode())[:-5])
    assert "short is damaged or cut short" in refusal("import", "short", "a")
    Path("wide").write_text(LONG, "utf-16")
    assert "wide is not text in UTF-8" in refusal("import", "wide", "a")
    assert "no rows to import" in refusal("import", write(), "a")
