"""`--resume` on a log that is longer than the prescan reads in full."""

import gzip
import signal
from pathlib import Path

import jobs
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from object_store import SECRET
from train_runs import (
    OPTIONS,
    SETTINGS,
    assert_same_run,
    files_in,
    load,
    progress_in,
    refusal,
    report,
    run,
    signal_in_step,
    write_log,
)

import heterps
from heterps_trainers.config import Request, TrainConfig
from heterps_trainers.feeding.dataset import Inputs
from heterps_trainers.lockstep import InputError
from heterps_trainers.run import run_files

STREAMED = [*OPTIONS, "--shuffle-rows=250", "--epochs=1", "--resume"]
OTHER_ROWS = "had other training rows"
BAD_CELL = "1.23E+18"


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shorten_the_prescan(patch, cells_ahead=0):
    """Makes 3,000 rows behave as billions do: a save in the first epoch has not seen them all."""
    patch.setattr("heterps_trainers.feeding.dataset.CHECKED_ROWS", 100)
    patch.setattr("heterps_trainers.reading.text.BLOCK_BYTES", 500)
    patch.setattr("heterps_trainers.row_check._CELLS_SUMMED_AHEAD", cells_ahead)


@pytest.fixture
def log(monkeypatch):
    shorten_the_prescan(monkeypatch)
    return write_log(Path("log.csv"), 3000)


def change_users(log, rows, user=None, name="changed.csv"):
    """Without a `user`, each id changes in its last digit, so the file keeps its size."""
    header, *lines = Path(log).read_text().splitlines(keepends=True)
    for row in rows:
        label, old, rest = lines[row].split(",", 2)
        lines[row] = f"{label},{user or int(old) ^ 1},{rest}"
    Path(name).write_text(header + "".join(lines))
    return Path(name)


def in_another_form(log):
    table = pyarrow.csv.read_csv(log)
    pq.write_table(table[:1234], "a.parquet")
    pyarrow.csv.write_csv(table[1234:], "b.csv")
    Path("b.gz").write_bytes(gzip.compress(Path("b.csv").read_bytes()))
    return ["a.parquet", "b.gz"]


def stop_in_step(step, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        signal_in_step(patch, step, signal.SIGTERM)
        run(*arguments, status=143)


def test_changed_ids_in_the_last_third_of_400_000_rows_are_refused():
    log = write_log(Path("log.csv"), 400_000)
    line = ["--model=lr", "--batch-size=32768", "--epochs=1", "--out=out", "--resume"]
    third = change_users(log, range(270_000, 400_000), name="third.csv")
    one = change_users(log, [333_333])
    assert one.stat().st_size == log.stat().st_size

    stop_in_step(1, log, *line)
    assert OTHER_ROWS in refusal(one, *line)
    expected = report(*in_another_form(log), *line)
    before = files_in(Path("out"))
    for changed in (third, one):
        assert OTHER_ROWS in refusal(changed, *line)
    assert report(log, *line) | {"format": "parquet"} == expected
    assert files_in(Path("out")) == before
    assert "Going on from the model" in run(one, *line, "--init=out").stderr


def test_the_first_epoch_sums_every_row_even_if_it_is_stopped(log):
    expected = report(log, *STREAMED, "--out=whole")
    stop_in_step(5, log, *STREAMED, "--out=out")
    assert report(log, *STREAMED, "--out=out") == expected
    for row in (99, 100, 1500, 2999):
        assert OTHER_ROWS in refusal(change_users(log, [row]), *STREAMED, "--out=out")
    assert "is finished" in run(*in_another_form(log), *STREAMED, "--out=out").stderr


def test_a_run_that_has_not_read_all_its_rows_needs_the_same_files(log):
    stop_in_step(2, log, *STREAMED, "--out=out")
    assert OTHER_ROWS in refusal(change_users(log, [400]), *STREAMED, "--out=out")
    said = refusal(change_users(log, [2999]), *STREAMED, "--out=out")
    assert "before it had read all its rows" in said
    assert "give it those files, unchanged" in said


def test_a_run_on_a_bucket_resumes_with_other_credentials_but_not_other_rows(log, bucket):
    def options(named):
        return [named("log.csv"), "--valid", named("*.csv"), "--test", named(""), *STREAMED]

    expected = report(log, "--valid", log, "--test", log, *STREAMED, "--out=whole")
    bucket.upload(log, "log.csv")
    stop_in_step(2, *options(bucket.url), "--out=out")
    assert not any(SECRET.encode() in data for data in files_in(Path("out")).values())
    bucket.upload(Path("whole/schema.toml"), "_schema.toml")
    bucket.upload(change_users(log, [2999]), "_changed.csv")
    said = refusal(bucket.url("_changed.csv"), *options(bucket.url)[1:], "--out=out")
    assert "before it had read all its rows" in said
    schema = ["--schema", bucket.plain_url("_schema.toml")]
    assert report(*options(bucket.plain_url), *schema, "--out=out") == expected
    assert_same_run(Path("out"), Path("whole"))


def test_a_change_in_any_piece_of_the_files_is_found(log, monkeypatch):
    monkeypatch.setattr("heterps_trainers.reading.files._HASHED_BYTES", 10_000)
    monkeypatch.setattr("heterps_trainers.reading.files._READ_BYTES", 1000)
    run(log, log, *STREAMED, "--out=out")
    for row in range(2999, 0, -600):
        assert OTHER_ROWS in refusal(log, change_users(log, [row]), *STREAMED, "--out=out")


def test_a_bad_cell_may_be_corrected_but_no_row_before_it_may_change(log):
    run(log, *STREAMED, "--out=whole")
    bad = change_users(log, [2900], BAD_CELL, name="bad.csv")
    stop_in_step(2, bad, *STREAMED, "--out=out")
    assert "line 2902" in refusal(bad, *STREAMED, "--out=out")
    assert OTHER_ROWS in refusal(change_users(log, [2500]), *STREAMED, "--out=out")
    run(*in_another_form(log), *STREAMED, "--out=out")
    assert_same_run(Path("out"), Path("whole"))
    assert OTHER_ROWS in refusal(change_users(log, [2900]), *STREAMED, "--out=out")


def save_as_the_first_release(path, fingerprint):
    """The fingerprints in these tests are those that heterps 0.1.0 gives their logs."""
    names = ("trainer", "config", "schema", "checksums", "parent", "progress", "serial")
    extra = {name: heterps.read_extra(path)[name] for name in names}
    schema = extra["schema"]
    kept = ("label", "features", "positive_from", "format", "given_columns")
    extra |= {"trainer": 2, "schema": {name: schema[name] for name in kept} | {"unique": ()}}
    heterps.save(path, *load(Path(path)), extra=extra | {"fingerprint": fingerprint})


def test_a_record_of_the_first_release_resumes_on_the_same_files(log):
    expected = report(log, *STREAMED, "--out=whole")
    stop_in_step(5, log, *STREAMED, "--out=out")
    save_as_the_first_release("out/latest", 3923221084)
    said = refusal(*in_another_form(log), *STREAMED, "--out=out")
    assert "saved by an earlier heterps" in said
    assert "--init out/latest" in said
    assert report(log, *STREAMED, "--out=out") == expected
    assert_same_run(Path("out"), Path("whole"))
    assert OTHER_ROWS in refusal(change_users(log, [200]), *STREAMED, "--out=out")
    assert "is finished" in run(*in_another_form(log), *STREAMED, "--out=out").stderr


def test_a_record_of_the_first_release_meets_its_bad_cell_again_and_then_takes_a_correction(log):
    bad = change_users(log, [2000], BAD_CELL)
    refusal(bad, *STREAMED, "--out=out")
    steps = progress_in(Path("out")).steps
    save_as_the_first_release("out/latest", 2370684978)
    assert "give it those files, unchanged" in refusal(log, *STREAMED, "--out=out")
    assert f"saved in out, at step {steps}" in refusal(bad, *STREAMED, "--out=out")
    assert "Resuming" in run(log, *STREAMED, "--out=out").stderr


def _resume(job, files, out):
    shorten_the_prescan(job.patch)
    job.patch.setattr("heterps_trainers.reading.files._HASHED_BYTES", 10_000)
    job.patch.setattr("heterps_trainers.reading.files._READ_BYTES", 1000)
    request = Request(TrainConfig(**SETTINGS), out=out, resume=True)
    try:
        return run_files(Inputs(files), request, job.communicator).epochs
    except InputError as error:
        return str(error)


@jobs.with_jobs(devices=["cpu"], layouts=["1x3"], routes=["direct"], launchers=["torchrun"])
def test_three_ranks_resume_from_a_bucket_what_one_began_on_a_disk(job, log, bucket, monkeypatch):
    monkeypatch.setattr("heterps_trainers.reading.files._HASHED_BYTES", 10_000)
    stop_in_step(2, log, *STREAMED, "--out=out")
    bucket.upload(log, "logs/part-0")
    assert job.run(_resume, files=[bucket.path / "logs"], out=Path("out").absolute()) == [1] * 3


@jobs.with_jobs(devices=["cpu"], layouts=["1x3"], routes=["direct"], launchers=["torchrun"])
def test_three_ranks_check_the_rows_of_one(job, log, tmp_path, monkeypatch):
    monkeypatch.setattr("heterps_trainers.reading.files._HASHED_BYTES", 10_000)
    monkeypatch.setattr("heterps_trainers.reading.files._READ_BYTES", 1000)
    stop_in_step(2, log, *STREAMED, "--out=out")

    def resume(*files):
        (result,) = set(
            job.run(_resume, files=[tmp_path / name for name in files], out=tmp_path / "out")
        )
        return result

    assert "before it had read all" in resume(change_users(log, [2999]))
    assert resume(log) == 1
    assert OTHER_ROWS in resume(change_users(log, [2999]))
    assert resume(*in_another_form(log)) == 1
    assert "is finished" in run(*in_another_form(log), *STREAMED, "--out=out").stderr
