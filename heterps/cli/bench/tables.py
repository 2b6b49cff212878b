"""The benchmarks of one process's tables: `table`, `retrieval`, `footprint` and so on."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import heterps
from heterps.backend.structs import MAX_DIM
from heterps.bench import background_save as background_bench
from heterps.bench import checkpoint as checkpoint_bench
from heterps.bench import footprint as footprint_bench
from heterps.bench import retrieval as retrieval_bench
from heterps.bench import table as table_bench
from heterps.bench.tiers import disk as disk_bench
from heterps.bench.tiers import large as large_bench
from heterps.bench.tiers import step as tier_step_bench
from heterps.bench.timing import copy_bandwidth_gb_s, device_name
from heterps.cli.bench.options import AllThreads, ScratchDisk, Threads, using
from heterps.cli.bench.printing import print_results
from heterps.cli.options import AsJson, RankDevice, row_dtype_of
from heterps.cli.sizes import parse_size
from heterps.scratch import scratch_folder


def table(
    dims: Annotated[
        list[int] | None,
        Option("--dim", min=1, max=MAX_DIM, help="May be repeated; else 8, 16, 64 and 128."),
    ] = None,
    rows: Annotated[
        int | None, Option(min=1, help="The default is 2^25 on a GPU, and 2^21 on a CPU.")
    ] = None,
    dtypes: Annotated[
        list[str] | None,
        Option("--dtype", help="Also time find as `serve --dtype` holds rows; may be repeated."),
    ] = None,
    device: RankDevice = None,
    threads: Threads = 1,
    as_json: AsJson = False,
) -> None:
    """Time find, pull and assign, beside a gather that needs no index."""
    for name in dtypes or ():
        row_dtype_of(name)
    with using(device, threads) as chosen:
        rows = rows or table_bench.ROWS[chosen.type]
        bandwidth = copy_bandwidth_gb_s(chosen)
        results = [
            table_bench.measure(dim, rows, chosen, dtypes or ()) for dim in dims or table_bench.DIMS
        ]
    units = "Rates are billions of keys a second."
    print_results({"device": device_name(chosen), "copy_gb_s": bandwidth}, results, units, as_json)


def retrieval(
    rows: Annotated[
        int | None, Option(min=1, help="The default is 10M on a GPU, and 1M on a CPU.")
    ] = None,
    dim: Annotated[int, Option(min=1, max=MAX_DIM)] = 64,
    k: Annotated[int, Option(min=1, help="The rows that each query asks for.")] = 100,
    queries: Annotated[
        list[int] | None, Option(min=1, help="May be repeated; else 1 and 1,024.")
    ] = None,
    device: RankDevice = None,
    threads: Threads = 1,
    as_json: AsJson = False,
) -> None:
    """Time top_k and sample, beside torch on a dense matrix and its keys; and hash_keys."""
    from heterps.bench import text_keys as text_keys_bench  # It loads pyarrow.

    with using(device, threads) as chosen:
        rows = rows or retrieval_bench.ROWS[chosen.type]
        about = {"device": device_name(chosen), "copy_gb_s": copy_bandwidth_gb_s(chosen)}
        results = retrieval_bench.measure(rows, dim, k, queries or retrieval_bench.QUERIES, chosen)
    sizes = {"rows": rows, "dim": dim, "k": k}
    rates = text_keys_bench.measure(min(rows, text_keys_bench.TEXTS))
    hashing = {"hash_keys_texts_per_s": rates} if as_json else {}
    units = f"Times are microseconds a call.\n{text_keys_bench.describe(rates)}"
    print_results(about | sizes | hashing, results, units, as_json)


def footprint(
    dims: Annotated[
        list[int] | None,
        Option("--dim", min=1, max=MAX_DIM, help="May be repeated; else 16 and 128."),
    ] = None,
    rows: Annotated[int, Option(min=1)] = footprint_bench.ROWS,
    device: RankDevice = None,
    as_json: AsJson = False,
) -> None:
    """Measure a growing table's memory for each row, and the time to a first step."""
    with using(device) as chosen:
        results = [footprint_bench.measure(d, rows, chosen) for d in dims or footprint_bench.DIMS]
    units = "Bytes are beyond a row's vector and rule state. Times are seconds."
    print_results({"device": device_name(chosen), "rows": rows}, results, units, as_json)


def checkpoint(
    disk: ScratchDisk = Path(),
    rows: Annotated[int, Option(min=1)] = checkpoint_bench.ROWS,
    dim: Annotated[int, Option(min=1, max=MAX_DIM)] = checkpoint_bench.DIM,
    device: RankDevice = None,
    threads: AllThreads = None,
    as_json: AsJson = False,
) -> None:
    """Time saving and loading a table, beside the disk's sequential rates."""
    with using(device, threads) as chosen:
        result = checkpoint_bench.measure(rows, dim, disk, chosen)
    units = "Rates are GB a second, and shares are of the disk's."
    print_results({"device": device_name(chosen)}, [result], units, as_json)


def background_save(
    disk: ScratchDisk = Path(),
    rows: Annotated[int, Option(min=1)] = checkpoint_bench.ROWS,
    dim: Annotated[int, Option(min=1, max=MAX_DIM)] = checkpoint_bench.DIM,
    device: RankDevice = None,
    threads: AllThreads = None,
    as_json: AsJson = False,
) -> None:
    """Time how long a background save stops training, and the steps beside it."""
    with using(device, threads) as chosen:
        sizes = sorted({min(keys, rows) for keys in background_bench.KEYS_A_STEP})
        results = [background_bench.measure(rows, dim, keys, disk, chosen) for keys in sizes]
    units = "Times are milliseconds. The stall's share is of a blocking save."
    print_results(
        {"device": device_name(chosen), "rows": rows, "dim": dim}, results, units, as_json
    )


_TIER_UNITS = {
    "step": "Times are microseconds a step.",
    "disk": "Rates are rows a second.",
    "large": "Peaks are over the process's size at the start.",
}


def tiers(
    part: Annotated[
        str,
        Argument(
            help="step: a tenth of the rows on the device. disk: nearly all on disk. "
            "large: the memory that a large table takes."
        ),
    ] = "step",
    *,
    disk: ScratchDisk = Path(),
    scale: Annotated[
        float | None,
        Option(
            min=1e-4, max=100, help="Multiplies the sizes. By default 1, or 0.02 for step on a CPU."
        ),
    ] = None,
    device_memory: Annotated[
        str | None, Option(metavar="SIZE", help="For large. On a GPU the default is 16GB.")
    ] = None,
    host_memory: Annotated[
        str | None, Option(metavar="SIZE", help="For large. On a GPU the default is 96GB.")
    ] = None,
    device: RankDevice = None,
    threads: AllThreads = None,
    as_json: AsJson = False,
) -> None:
    """Time a table that is larger than its device, beside one that fits or the disk's own rate."""
    if part not in _TIER_UNITS:
        raise ValueError(f"there is no part {part!r}; use any of {', '.join(_TIER_UNITS)}")
    given = {"--device-memory": device_memory, "--host-memory": host_memory}
    if part != "large" and any(given.values()):
        raise ValueError(f"{part} chooses its own budgets; give none, or run large")
    result: object
    with (
        using(device, threads) as chosen,
        scratch_folder(disk) as folder,
    ):
        scale = scale or (0.02 if (part, chosen.type) == ("step", "cpu") else 1.0)
        if part == "step":
            result = tier_step_bench.measure(scale, chosen)
        elif part == "disk":
            result = disk_bench.measure(round(disk_bench.ROWS * scale), folder, chosen)
        else:
            on_device, on_host = (
                round(usual * scale) if size is None else parse_size(option, size)
                for (option, size), usual in zip(
                    given.items(), large_bench.BUDGETS[chosen.type], strict=True
                )
            )
            storage = heterps.Storage(on_device, on_host, folder)
            rows = round(large_bench.ROWS[chosen.type] * scale)
            result = large_bench.measure(rows, storage, chosen)
    print_results(
        {"device": device_name(chosen), "scale": scale}, [result], _TIER_UNITS[part], as_json
    )
