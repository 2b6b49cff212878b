"""Files, ranks, held-out rows, the shuffle and its memory."""

import os
import threading
import weakref
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest
from click_logs import batches, contents, criteo_row, prescan, write

from heterps_trainers.columns import forms, sample
from heterps_trainers.feeding import holdout, parts
from heterps_trainers.feeding.dataset import Inputs, read_dataset
from heterps_trainers.feeding.parts import Place
from heterps_trainers.feeding.windows import Order, cut
from heterps_trainers.reading import text
from heterps_trainers.reading.errors import DataError
from heterps_trainers.reading.hints import Hints
from heterps_trainers.threads import in_order


def numbered(folder, rows, name="log"):
    """Row n has the id n, and n % 3 tags."""
    lines = "".join(f"{n % 2},{n},{f'{n}|' * (n % 3)}\n" for n in rows)
    return write(folder, "label,id,tags\n" + lines, name)


def with_ids(*files, **options):
    return prescan(*files, hints=Hints(ids=["id"]), **options)


def ids(dataset, log=None, order=None):
    found = contents(dataset, log, order)
    rows = [key for (key,) in found["id"]]
    assert found["label"] == [n % 2 for n in rows]
    assert found["tags"] == [[n] * (n % 3) for n in rows]
    return rows


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 400)


def test_folders_and_patterns_are_read_in_natural_order(tmp_path):
    for n, name in enumerate(["day_2/a", "day_2/b.csv", "day_10/a", "day_11"]):
        numbered(tmp_path / "logs", [n], name)
    for name, content in {
        "_SUCCESS": "x",
        "day_2/.a.crc": "x",
        "day_3": "",
        "day_4": "label,id,tags",
    }.items():
        write(tmp_path / "logs", content, name)
    for given in ("logs", "logs/day_*", "l*/**/*"):
        dataset = with_ids(tmp_path / given)
        assert ids(dataset) == [0, 1, 2, 3]
        assert "These files are empty" in dataset.notes[0]
    assert ids(with_ids([tmp_path / "logs/day_11", tmp_path / "logs/day_?/*"])) == [3, 0, 1]


def test_what_is_not_there_is_reported_before_any_reading(tmp_path):
    (tmp_path / "folder").mkdir()
    bad = write(tmp_path, "\0")
    for name, message in {
        "x": "no such file",
        "x*": "no file matches",
        "folder": "no files",
    }.items():
        with pytest.raises(DataError, match=message):
            prescan(bad, [], tmp_path / name)


def test_a_pipe_is_read_again_from_a_copy_and_refused_by_several_ranks(tmp_path):
    reader, writer = os.pipe()
    os.write(writer, numbered(tmp_path, range(5)).read_bytes())
    os.close(writer)
    pipe = Path(f"/dev/fd/{reader}")
    with ExitStack() as stack:
        dataset = read_dataset(Inputs([pipe]), stack, seed=0, most_kept=1)
        assert ids(dataset) == ids(dataset) == [*range(5)]
    os.close(reader)  # As a launcher does.
    os.mkfifo(tmp_path / "fifo")
    for path in (pipe, tmp_path / "fifo"):
        with pytest.raises(DataError, match="several ranks cannot read one pipe"):
            prescan(tmp_path / "log", [], path, place=Place(0, 2))


def test_a_file_that_changes_between_passes_is_refused(tmp_path):
    dataset = with_ids(numbered(tmp_path, range(5)), most_kept=1)
    numbered(tmp_path, range(6))
    with pytest.raises(DataError, match="changed while it was in use"):
        ids(dataset)


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize("world_size", [2, 3, 9])
@pytest.mark.parametrize("form", ["csv", "criteo", "libsvm", "parquet"])
def test_each_row_is_held_by_exactly_one_rank(tmp_path, form, world_size):
    def file(rows):
        content = {
            "csv": "label,id,x\n" + "".join(f"{n % 2},{n},{n}.5\n\n" for n in rows),
            "criteo": "".join(f"{criteo_row(str(n % 2), str(n), f'{n:08x}')}\n\n" for n in rows),
            "libsvm": "".join(f"{n % 2} {n}:1 99:0.5\n" for n in rows),
            "parquet": {"label": [n % 2 for n in rows], "tags": [[n] * n for n in rows]},
        }
        return write(tmp_path, content[form], str(rows.start))

    files = [file(range(4)), file(range(4, 5)), file(range(5, 7))]
    whole = prescan(files)
    shares = [
        prescan(files, place=Place(rank, world_size), most_kept=1) for rank in range(world_size)
    ]
    for rank, share in enumerate(shares):
        assert (share.schema, share.train.total) == (whole.schema, 7)
        assert contents(share) == {
            name: column[rank::world_size] for name, column in contents(whole).items()
        }
    assert sum(share.train.checksum for share in shares) % 2**64 == whole.train.checksum


@pytest.mark.usefixtures("any_block_size")
def test_a_long_log_is_counted_by_its_labels_and_has_one_checksum_in_any_form(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("heterps_trainers.feeding.dataset.CHECKED_ROWS", 5)

    def summary(labels, values, world_size=1, parquet=False):
        rows = "".join(map("{},{}\n".format, labels, values))
        path = write(tmp_path, {"label": labels, "a": values} if parquet else "label,a\n" + rows)
        places = [Place(rank, world_size) for rank in range(world_size)]
        logs = [prescan(path, most_kept=2, place=place).train for place in places]
        return (
            logs[0].total,
            sum(log.positives for log in logs),
            sum(log.checksum for log in logs) % 2**64,
        )

    labels, values = [0, 1, 0] * 3, [*range(9)]
    expected = summary(labels, values)
    assert expected[:2] == (9, 3)
    assert expected == summary(labels, values, 2) == summary(labels, values, parquet=True)
    assert expected == summary(labels, [0, 1, 2, 3, 4, 9, 9, 9, 9])
    assert expected != summary(labels, [0, 1, 2, 3, 9, 5, 6, 7, 8])
    assert expected != summary([*labels[:6], 0, 0, 1], values)


@pytest.mark.parametrize(
    ("is_sorted", "kept", "notes"), [(True, 1000, 1), (True, 10**6, 0), (False, 1000, 0)]
)
def test_a_sorted_log_that_the_window_cannot_mix_gets_a_note(tmp_path, is_sorted, kept, notes):
    labels = np.random.default_rng(0).random(200_000) < 0.01
    path = write(tmp_path, {"label": np.sort(labels) if is_sorted else labels, "a": labels})
    dataset = prescan(path, hints=Hints(ids=["a"]), most_kept=kept)
    assert sum("look sorted" in note for note in dataset.notes) == notes


def test_past_the_sample_only_its_own_rank_parses_a_row(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "SAMPLE_ROWS", 1)
    monkeypatch.setattr(forms, "_ROWS", 1)
    path = write(tmp_path, "label:1 a:x\nlabel:0 a:y\n\nlabel:1 a:z\nlabel:0 bad\n")
    assert contents(prescan(path, place=Place(0, 2)))["label"] == [1, 1]
    with pytest.raises(DataError, match="line 5: found 'bad'"):
        prescan(path, place=Place(1, 2))


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(("most", "held"), [(10**5, 300), (40, 40)])
def test_the_held_out_rows_are_seeded_and_apart_from_the_rest(tmp_path, monkeypatch, most, held):
    monkeypatch.setattr(holdout, "MOST_HELD_OUT_ROWS", most)
    path = numbered(tmp_path, range(3000))
    dataset = with_ids(path, seed=1, most_kept=1)
    valid = ids(dataset, dataset.valid)
    trained = ids(dataset, order=Order(64, 500, (1, 0), dataset.held_out))
    assert (len(valid), len(trained)) == (held, dataset.samples)
    assert sorted(valid + trained) == [*range(3000)]
    assert 1000 < np.mean(valid) < 2000
    early = with_ids(path, seed=1, most_kept=1)
    assert ids(early, early.valid) == valid
    resumed = with_ids(path, seed=1, most_kept=1)
    assert ids(resumed, order=Order(64, 500, (1, 0), resumed.held_out, 1280)) == trained[1280:]
    path.rename(path := tmp_path / "moved")  # The rows have been picked up on the way.
    assert ids(resumed, resumed.valid) == valid
    assert valid != with_ids(path, seed=2).held_out.tolist()
    monkeypatch.setattr(text, "BLOCK_BYTES", 10**6)
    for rank in range(3):
        share = with_ids(path, seed=1, place=Place(rank, 3))
        assert ids(share, share.valid) == [n for n in valid if n % 3 == rank]


@pytest.mark.usefixtures("small_blocks")
def test_the_order_depends_on_the_seed_alone_and_can_start_anywhere(tmp_path):
    path = numbered(tmp_path, range(1111))
    kept, streamed = with_ids(path), with_ids(path, most_kept=1110)

    def order(start=0, epoch=0):
        return Order(50, 220, (7, epoch), kept.held_out, start)

    whole = ids(kept, order=order())
    assert [batch.total for batch in batches(streamed, order=order())] == [50] * 20
    assert whole != sorted(whole)
    assert max(whole[:250]) < min(whole[250:])  # A window is a whole number of batches.
    assert whole != ids(kept, order=order(epoch=1))
    for start in (0, 50, 250, 950, 1000):
        assert ids(streamed, order=order(start)) == whole[start:]
    share = with_ids(path, place=Place(1, 4), most_kept=1)
    assert ids(share, order=order(300)) == [n for n in whole[300:] if n % 4 == 1]
    is_own = np.concatenate([batch.is_own for batch in batches(share, order=order())])
    assert is_own.tolist() == [n % 4 == 1 for n in whole]


@pytest.mark.usefixtures("small_blocks")
def test_the_rows_in_memory_do_not_grow_with_the_log(tmp_path, monkeypatch):
    alive, peaks, encode = weakref.WeakValueDictionary(), [], parts.encode

    def tracked(*arguments, **options):
        found = encode(*arguments, **options)
        alive[id(found.samples)] = found.samples
        peaks.append(sum(len(reference() or ()) for reference in alive.valuerefs()))
        return found

    monkeypatch.setattr(parts, "encode", tracked)
    monkeypatch.setattr(parts, "count_threads", lambda _: 2)
    dataset = with_ids(numbered(tmp_path, range(30_000)), most_kept=1000)
    with closing(cut(dataset.train.parts, Order(100, 1000, (0, 0)))) as selections:
        assert sum(len(batch.positions) for batch in selections) == 30_000
    assert 1000 < max(peaks) < 3500


def test_a_stage_keeps_its_order_raises_in_place_and_leaves_no_thread():
    def items():
        try:
            yield from range(10**9)
        finally:
            closed.append(True)

    closed, before = [], threading.active_count()
    with closing(in_order(lambda n: 10 // (5 - n), items(), threads=3, ahead=4)) as results:
        assert [next(results) for _ in range(5)] == [2, 2, 3, 5, 10]
        with pytest.raises(ZeroDivisionError):
            next(results)
    assert (closed, threading.active_count()) == ([True], before)
