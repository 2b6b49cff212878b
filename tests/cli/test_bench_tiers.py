import json

import pytest
from test_bench_and_doctor import invoke

from heterps.bench.timing import WrongAnswerError
from heterps.table.tiers.disk import Disk

pytestmark = pytest.mark.usefixtures("threads")


@pytest.fixture
def bench(tmp_path, monkeypatch):
    for part in ("step", "disk", "large"):
        monkeypatch.setattr(f"heterps.bench.tiers.{part}._STEPS", 8)
    for part in ("step", "disk"):
        monkeypatch.setattr(f"heterps.bench.tiers.{part}._FILLING_STEPS", 8)

    def run(options):
        report = invoke(f"bench tiers {options} --disk {tmp_path} --threads 1 --json")
        assert not list(tmp_path.iterdir())
        return json.loads(report)["results"][0]

    return run


def test_the_step_has_a_tenth_of_its_rows_on_the_device(bench, device):
    result = bench(f"--scale 0.001 --device {device}")
    assert result["rows"] == 50_000
    assert result["device_share"] == pytest.approx(0.1, abs=0.01)
    assert result["misses_a_step"] > 100


def test_the_disks_rate_is_set_beside_the_faster_way_of_reading(bench, device):
    result = bench(f"disk --scale 0.01 --device {device}")
    assert result["disk_share"] > 0.9
    reads = max(result["python_reads"], result["native_reads"])
    assert 0 < result["share_of_reads"] == pytest.approx(result["trained"] / reads)


def test_a_large_table_is_in_all_tiers(bench, device):
    scale = {"cpu": 0.005, "cuda": 0.0002}[device]
    result = bench(f"large --scale {scale} --device-memory 3MB --host-memory 5MB --device {device}")
    assert sum(result["rows_by_tier"].values()) == result["rows"] == 40_000
    assert min(result["rows_by_tier"].values()) > 0
    assert sum(result["budgets_gb"].values()) == pytest.approx(0.008)


def test_rows_that_the_disk_gives_back_wrong_are_noticed(bench, monkeypatch):
    read = Disk.read
    monkeypatch.setattr(Disk, "read", lambda disk, at, *rest: read(disk, at.flip(0), *rest))
    with pytest.raises(WrongAnswerError, match="tiered table's rows"):
        bench("disk --scale 0.01 --device cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("cache", "no part 'cache'"),
        ("step --host-memory 1GB", "its own budgets"),
        ("large --host-memory much", "--host-memory"),
    ],
)
def test_bad_options_of_bench_tiers_are_refused(bench, options, message):
    with pytest.raises(ValueError, match=message):
        bench(options)
