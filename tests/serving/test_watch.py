"""New checkpoints and deltas, while clients read."""

import ctypes
import re
import shutil
import time

import psutil
import pytest
from servers import Readers, Server, Versions, assert_bits, until, version_of

import heterps
from heterps import TableConfig
from heterps.checkpoint import load
from heterps.checkpoint.table_loader import TableLoader
from heterps.serving import memory, tables


@pytest.fixture
def watched(tmp_path):
    (folder := tmp_path / "watched").mkdir()
    return folder


def flip_a_byte(checkpoint):
    """Of the last part, so that a load which did not check first would already have begun."""
    part = max(checkpoint.glob("parts-*/table1-*rows*"))
    data = part.read_bytes()
    part.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    return lambda: part.write_bytes(data)


def refused(server, count):
    until(lambda: server.metric("heterps_versions_refused_total") >= count, server.log)


def test_fifty_deltas_under_load_lose_no_request_and_mix_no_versions(watched, device):
    versions = Versions(watched)
    with Server(versions.save("base"), "--watch", watched, device=device) as server:
        with Readers(server, versions, 8) as readers:
            for number in range(50):
                server.wait_to_serve(versions.save(f"delta{number}", delta=True))
                readers.wait_for_more(40)
        assert len(readers.seen) == 51
        assert server.metric("heterps_versions_applied_total") == 50
        assert server.metric("heterps_rows", table="a") == 299


def test_a_hundred_clients_are_served_during_reloads_and_a_failed_one(tmp_path, watched, device):
    versions = Versions(tmp_path, rows=200_000)
    with Server(versions.save("first"), "--watch", watched, device=device) as server:
        damaged, second = versions.save("damaged"), versions.save("second")
        delta = versions.save("delta", delta=True)
        flip_a_byte(damaged)
        with Readers(server, versions, 100) as readers:
            damaged.rename(watched / "damaged")
            refused(server, 1)
            for path in (second, delta):
                readers.wait_for_more(400)
                server.wait_to_serve(path.rename(watched / path.name))
            readers.wait_for_more(400)
        assert sorted(map(versions.numbers.get, readers.seen)) == [0, 2, 3]
        assert "does not match its checksum" in server.log


def wait_in_the_second_load(gate):
    take, contexts = TableLoader.take, []

    def taking(loader, *given):
        take(loader, *given)
        contexts.append(loader.group.context)

    def checking(loader, *given, check=TableLoader.check):
        if contexts and contexts[-1] is not contexts[0]:
            print("half loaded", flush=True)
            until(gate.exists)
        check(loader, *given)

    TableLoader.take, TableLoader.check = taking, checking


def test_the_old_version_is_served_while_the_new_one_is_half_loaded(tmp_path, watched):
    versions, prepare = Versions(watched), (wait_in_the_second_load, tmp_path / "gate")
    with Server(first := versions.save("first"), "--watch", watched, prepare=prepare) as server:
        second = versions.save("second")
        server.wait_for("half loaded")
        assert versions.read(server.client()) == [(version_of(first), 0)] * 2
        (tmp_path / "gate").touch()
        server.wait_to_serve(second)


def test_a_damaged_or_early_delta_is_refused_until_it_can_be_applied(tmp_path, watched, device):
    versions = Versions(tmp_path)
    base, one, two = versions.save("base"), *(versions.save(name, True) for name in ("one", "two"))
    stranger = Versions(tmp_path / "other", number=50)
    stranger.save("base")
    with Server(base, "--watch", watched, device=device) as server, Readers(server, versions, 2):
        two = two.rename(watched / "two")
        server.wait_for("two.*does not follow")
        stranger.save("delta", delta=True).rename(watched / "stranger")
        flip_a_byte(one)
        one = one.rename(watched / "one")
        (watched / "junk").mkdir()
        (watched / "junk" / "manifest.json").write_text("{")
        refused(server, 4)
        assert server.version == version_of(base)
        flip_a_byte(one)
        server.wait_to_serve(two)


def test_a_copy_that_brings_the_manifest_first_is_taken_once_it_is_whole(tmp_path, watched):
    versions = Versions(tmp_path)
    with Server(versions.save("base"), "--watch", watched) as server:
        delta = versions.save("delta", delta=True)
        shutil.copytree(delta, watched / "delta", ignore=shutil.ignore_patterns("parts-*"))
        server.wait_for("is missing")
        for parts in delta.glob("parts-*"):
            shutil.copytree(parts, watched / "delta" / parts.name)
        server.wait_to_serve(delta)


def little_free_memory():
    memory.free_bytes = lambda: 10**7


@pytest.mark.parametrize("bound", ["budget", "machine"])
def test_a_reload_that_cannot_fit_leaves_the_old_version_serving(watched, device, bound):
    if (device, bound) == ("cuda", "machine"):
        pytest.skip("a GPU refuses memory by itself")
    versions = Versions(watched, rows=100_000, dim=16)
    options = ("--device-memory", "40MB") if bound == "budget" else ()
    start = {"device": device, "prepare": None if options else (little_free_memory,)}
    with Server(base := versions.save("base"), "--watch", watched, *options, **start) as server:
        with Readers(server, versions, 2) as readers:
            versions.save("full")
            server.wait_for("refused.*full.*(no room|are free)")
            readers.wait_for_more(10)
        assert readers.seen == {version_of(base)}
        small = Versions(watched, dim=16, number=7)
        server.wait_to_serve(small.save("small"))
        assert small.read(server.client())[0][1] == 7


def test_tiered_tables_take_deltas_and_reloads(tmp_path, watched, device):
    versions = Versions(watched, rows=20_000, dim=32)
    budgets = "--device-memory", "3MB", "--host-memory", "4MB", "--disk", tmp_path / "disk"
    with Server(versions.save("base"), "--watch", watched, *budgets, device=device) as server:
        assert sum(file.stat().st_size for file in (tmp_path / "disk").rglob("rows-*")) > 10**6
        with Readers(server, versions, 2) as readers:
            for number in range(4):
                server.wait_to_serve(versions.save(str(number), delta=number % 2 == 0))
                readers.wait_for_more(12)
        assert len(readers.seen) == 5


def return_freed_blocks():
    """Else glibc keeps some of a load's buffers: up to 80 MB here, gained at random reloads."""
    mmap_threshold = -3
    assert ctypes.CDLL(None).mallopt(mmap_threshold, 2**17)


def test_memory_is_level_over_reloads_of_one_folder(tmp_path):
    versions = Versions(tmp_path, rows=100_000, dim=32)
    path = versions.save("model")
    with Server(path, "--watch", path, prepare=[return_freed_blocks]) as server:
        process, sizes = psutil.Process(server.processes[0].pid), []
        for _ in range(8):
            server.wait_to_serve(versions.save("model"))
            versions.read(server.client())
            sizes.append((process.memory_info().rss, process.num_fds()))
        assert min(sizes[-2:])[0] < max(sizes[:2])[0] + 10e6  # One version is 45 MB.
        assert sizes[-1][1] <= sizes[0][1] + 2


def test_a_start_goes_straight_to_the_newest_version_that_loads(watched):
    versions = Versions(watched)
    paths = [versions.save(str(at), delta=at % 3 > 0) for at in range(6)]
    flip_a_byte(paths[5])
    with Server(paths[0], "--watch", watched) as server:
        assert f"Serving version {version_of(paths[4])}" in server.log
        assert versions.read(server.client())[0][1] == 4
    with Server(*paths[:3]) as server:
        assert versions.read(server.client())[0] == (version_of(paths[2]), 2)


def test_a_copy_of_an_earlier_save_does_not_take_the_server_back(tmp_path, watched):
    monday, versions = Versions(tmp_path).save("monday"), Versions(tmp_path)
    earlier, later = versions.save("9"), versions.save("10")
    with Server(later, "--watch", watched) as server:
        for count, path in enumerate((earlier, monday), 1):
            shutil.copytree(path, watched / ".copy", copy_function=shutil.copyfile)
            (watched / ".copy").rename(watched / path.name)
            refused(server, count)
        assert server.version == version_of(later)


def test_the_server_follows_a_job_that_moves_to_a_machine_with_a_slower_clock(watched, monkeypatch):
    versions, later = Versions(watched), time.time_ns() + 3600 * 10**9
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: later)
        base = versions.save("base")
    moved = Versions(watched, number=1)
    heterps.load(base, moved.comm)
    delta = moved.save("delta", delta=True)
    with Server(base, "--watch", watched) as server:
        assert f"Serving version {version_of(delta)}" in server.log
        for _ in range(2):
            server.wait_to_serve(moved.save("full"))


def test_a_delta_that_a_full_save_has_overtaken_is_not_called_refused(tmp_path, watched):
    (staged := tmp_path / "staged").mkdir()
    versions, link = Versions(staged), tmp_path / "link"
    link.symlink_to(watched)
    with Server(versions.save("../base").resolve(), "--watch", link) as server:
        *_, full = (versions.save(name, name != "full") for name in ("d1", "d2", "d3", "full"))
        (tmp_path / "next").symlink_to(staged)
        (tmp_path / "next").replace(link)
        server.wait_to_serve(full)
        server.wait_to_serve(versions.save("d4", delta=True))
        assert server.metric("heterps_versions_refused_total") == 0


def tell_of_loads():
    load_incrementally = tables.load_incrementally

    def loading(checkpoint, *given, **options):
        print("reading", checkpoint.path.name, flush=True)
        load_incrementally(checkpoint, *given, **options)

    tables.load_incrementally = loading


def test_an_incomplete_delta_costs_no_load_of_its_base(tmp_path, watched):
    versions, other = Versions(tmp_path), Versions(watched)
    other.save("old")
    with Server(versions.save("new"), "--watch", watched, prepare=(tell_of_loads,)) as server:
        delta = other.save("../delta", delta=True)
        min(delta.glob("parts-*/*")).unlink()
        delta.rename(watched / "delta")
        server.wait_for("refused.*delta.*is missing")
        assert ("reading new" in server.log, "reading old" in server.log) == (True, False)


def test_a_delta_of_other_tables_waits_for_its_base(tmp_path, watched):
    base = Versions(tmp_path).save("base")
    changed = heterps.HeterComm(
        [TableConfig("a", 4, pooling="mean"), TableConfig("b", 8)], device="cpu"
    )
    heterps.load(base, changed)
    with Server(base, "--watch", watched) as server:
        base = base.rename(tmp_path / "away")
        heterps.save_delta(watched / "mean", changed)
        server.wait_for("must be loaded with its base")
        base.rename(watched / "base")
        server.wait_to_serve(watched / "mean")


def test_the_server_follows_a_job_that_resumes_from_the_given_checkpoint(tmp_path, watched):
    versions = Versions(watched)
    base = versions.save("../base").resolve()
    with Server(base, "--watch", watched) as server:
        for name in ("d1", "d2"):
            server.wait_to_serve(versions.save(name, delta=True))
        heterps.load(base, versions.comm)
        for name in ("r1", "r2"):
            server.wait_to_serve(versions.save(name, delta=True))
        assert versions.read(server.client())[0][1] == 4
    shutil.rmtree(base)
    with Server(base, "--watch", versions.save("full").parent) as server:
        assert versions.read(server.client())[0][1] == 5


def test_a_new_checkpoint_may_have_more_tables_in_another_order(watched):
    versions = Versions(watched)
    with Server(versions.save("base"), "--watch", watched) as server:
        versions.read(client := server.client())
        client.find("a", versions.keys[:2])
        # The old ones are as wide together as before, so only the layout shows their order.
        other = heterps.HeterComm([TableConfig("b", 8), TableConfig("a", 4)], device="cpu")
        rows = other.pull_sparse("a", versions.keys[:2])
        heterps.save(watched / "other", other)
        server.wait_to_serve(watched / "other")
        assert_bits(client.find("a", versions.keys[:2])[0], rows)
        assert_bits(client.find_all({"a": versions.keys[:2], "b": [1, 2]})["a"], rows)

        changed = heterps.HeterComm(
            [TableConfig("b", 8), TableConfig("a", 4, pooling="mean")], device="cpu"
        )
        heterps.load(watched / "other", changed)
        heterps.save_delta(watched / "mean", changed)
        server.wait_to_serve(watched / "mean")
        assert_bits(client.pool("a", versions.keys[:2], [2]), rows.sum(0, keepdim=True) / 2)

        server.wait_to_serve(save_tables(watched / "more", a=4, b=8, c=2))
        assert client.tables() == {"a": 4, "b": 8, "c": 2}


def save_tables(path, **dims):
    tables = [TableConfig(name, dim) for name, dim in dims.items()]
    heterps.save(path, heterps.HeterComm(tables, device="cpu"))
    return path


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_version_that_lacks_a_served_table_is_refused(watched, ranks):
    versions = Versions(watched)
    with Server(base := versions.save("base"), "--watch", watched, ranks=ranks) as server:
        with Readers(server, versions, 2) as readers:
            save_tables(watched / "unrelated", other=4)
            until(lambda: "refused" in server.log or server.version != version_of(base))
            assert server.version == version_of(base)
            assert re.search("unrelated.*has no table 'a'.*restart the server with it", server.log)
            save_tables(watched / "wider", a=4, b=9)
            server.wait_for("refused.*wider.*'b' has vectors of 9, not 8")
            server.wait_to_serve(delta := versions.save("delta", delta=True))
            readers.wait_for_more(10)
        assert len(readers.seen) == 2
        assert server.metric("heterps_versions_refused_total") == 2
    save_tables(watched / "last", a=4)
    with Server(base, "--watch", watched, ranks=ranks) as server:
        assert server.version == version_of(delta)
        assert re.search("refused.*last.*has no table 'b'", server.log)


def break_off_once(gate):
    take, has_failed = load._Tables._take, []

    def taking(tables, *given):
        for at, piece in enumerate(take(tables, *given)):
            if tables._delta and at == 2 and not has_failed:
                has_failed.append(True)
                raise OSError(5, "Input/output error")
            yield piece

    def checking(*given, check=TableLoader.check):
        until(lambda: not has_failed or gate.exists())
        check(*given)

    load._Tables._take, TableLoader.check = taking, checking


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_delta_that_breaks_off_is_never_served_in_part(tmp_path, watched, ranks):
    versions, start = (
        Versions(watched),
        {"prepare": (break_off_once, tmp_path / "gate"), "ranks": ranks},
    )
    with Server(base := versions.save("base"), "--watch", watched, **start) as server:
        delta, client = versions.save("delta", delta=True), server.client()
        with pytest.raises(heterps.ServerError, match="not loaded"):  # noqa: PT012
            while True:
                assert versions.read(client) == [(version_of(base), 0)] * 2
        assert not client.ready()
        (tmp_path / "gate").touch()
        until(client.ready)
        (delta / "manifest.json").touch()
        server.wait_to_serve(delta)
        assert versions.read(client)[0][1] == 1


def test_free_memory_is_the_least_that_any_control_group_leaves(tmp_path):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return memory.free_bytes(tmp_path)

    def group(folder, limit, usage):
        files = {"max": limit, "current": usage, "stat": "active_file 1\ninactive_file 50\n"}
        return {
            f"sys/fs/cgroup/{folder}/memory.{name}": f"{value}\n" for name, value in files.items()
        }

    assert write({"proc/meminfo": "MemTotal: 9 kB\nMemAvailable:    2 kB\n"}) == 2048
    assert write({"proc/self/cgroup": "0::/pod/box\n"} | group("pod/box", "max", 100)) == 2048
    assert write(group("pod", 1000, 300)) == 750
    assert memory.free_bytes() > 0
