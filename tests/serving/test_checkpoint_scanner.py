"""Which of a folder's checkpoints is served next."""

import shutil
import time
from pathlib import Path

import pytest
from servers import Versions

from heterps.serving.checkpoint_scanner import Candidate, CheckpointScanner, best_chain


def full(name, number, saved=None):
    return Candidate(
        Path(name), name, number, [], False, 100, 10 + number if saved is None else saved
    )


def delta(name, number, parents, saved=None):
    return full(name, number, saved)._replace(parents=parents.split(), is_delta=True, bytes=30)


BASE, D1, FULL, D2 = (
    full("base", 0),
    delta("d1", 1, "base"),
    full("full", 2),
    delta("d2", 3, "d1 full"),
)
LONG = [delta("e1", 1, "base"), *(delta(f"e{at}", at, f"e{at - 1}") for at in range(2, 6))]

CASES = {
    "deltas come in order": ([D2, D1, BASE], BASE, "d1 d2"),
    "a gap holds them back": ([D2, BASE], BASE, ""),
    "a full checkpoint bridges it": ([D2, FULL], BASE, "full d2"),
    "deltas are cheaper than a reload": ([D1, FULL, D2], BASE, "d1 d2"),
    "unless they are many": ([*LONG, full("f", 6), delta("g", 7, "e5 f")], BASE, "f g"),
    "what is served stays": ([BASE, D1, FULL, D2], D2, ""),
    "an earlier save is passed over": ([full("old", 9, saved=1)], D2, ""),
    "a job that went back is followed": ([FULL, full("again", 1, saved=99)], D2, "again"),
    "and then not left": ([FULL, D2], full("again", 1, saved=99), ""),
    "its deltas too": ([FULL, D2, delta("b", 3, "full", saved=99)], D2, "full b"),
    "the later of two branches": ([D1, D2, delta("b", 1, "base", saved=99)], BASE, "b"),
    "a delta applies whatever its clock said": ([delta("b", 1, "base", saved=1)], BASE, "b"),
    "a loop ends": ([delta("p", 1, "base q"), delta("q", 2, "p")], BASE, "p q"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_chain_to_the_latest_version(case):
    candidates, served, expected = CASES[case]
    assert [
        candidate.id for candidate in best_chain(candidates, served, served.saved_ns)
    ] == expected.split()


def test_a_folder_that_is_a_checkpoint_has_only_deltas_within_it(tmp_path):
    versions, scanner = Versions(tmp_path), CheckpointScanner(tmp_path, [], pytest.fail)
    for name in ("latest", ".being-copied"):
        versions.save(name)
    versions.save("delta", delta=True)
    (tmp_path / "notes.txt").touch()
    assert (scanner.scan(), scanner.scan()) == (True, False)
    assert {candidate.path.name for candidate in scanner.usable()} == {"latest", "delta"}
    versions.save(".")
    assert scanner.scan()
    assert {candidate.path for candidate in scanner.usable()} == {tmp_path, tmp_path / "delta"}


def test_a_refused_copy_is_new_only_once_its_files_have_rested(tmp_path, monkeypatch):
    path, scanner = Versions(tmp_path).save("base"), CheckpointScanner(tmp_path, [], pytest.fail)
    scanner.scan()
    scanner.set_refused(path, True)

    def is_new_at(seconds, grows=False):
        with open(max(path.glob("parts-*/*")), "ab") as part, monkeypatch.context() as patch:
            part.write(bytes(grows))
            part.flush()
            patch.setattr(time, "monotonic", lambda: seconds)
            return scanner.scan()

    assert not any([is_new_at(0), is_new_at(10), *(is_new_at(at, True) for at in (11, 12, 13))])
    assert [is_new_at(at) for at in (13.5, 14.5, 20)] == [False, True, False]


def test_a_given_checkpoint_counts_until_it_is_saved_over(tmp_path):
    (watched := tmp_path / "watched").mkdir()
    base = (versions := Versions(tmp_path)).save("base")
    scanner = CheckpointScanner(watched, [base], pytest.fail)
    scanner.scan()
    scanner.set_refused(base, True)
    shutil.copyfile(base / "manifest.json", tmp_path / "copy")
    (tmp_path / "copy").replace(base / "manifest.json")
    assert (scanner.scan(), scanner.usable()) == (True, [scanner.given(base)])
    versions.save("base")
    assert (scanner.scan(), scanner.usable()) == (False, [])


def test_a_manifest_is_read_again_after_a_failure_of_the_disk(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(5, "Input/output error")

    path, failures = Versions(tmp_path).save("base"), []
    scanner = CheckpointScanner(tmp_path, [], lambda path, _: failures.append(path))
    with monkeypatch.context() as patch:
        patch.setattr("heterps.serving.checkpoint_scanner.read_manifest", fail)
        assert (scanner.scan(), failures) == (False, [path])
    assert scanner.scan()


def test_the_watched_folder_may_be_given_for_the_checkpoints_in_it(tmp_path):
    first, refused = Versions(tmp_path).save("first"), []
    scanner = CheckpointScanner(tmp_path, [tmp_path], lambda path, _: refused.append(path))
    scanner.scan()
    assert ([candidate.path for candidate in scanner.usable()], refused) == ([first], [])
    CheckpointScanner(tmp_path, [tmp_path / "gone"], lambda path, _: refused.append(path))
    assert refused == [tmp_path / "gone"]
