"""Generates a click log in Criteo's form, as raw text and as Parquet."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from numpy.typing import NDArray

from heterps.bench.workloads import DLRM_ROWS, EXPONENT
from heterps_trainers.reading.formats import CRITEO_COUNTS, CRITEO_IDS
from heterps_trainers.threads import count_threads, in_order

NAMES = {"parquet": "log.parquet", "text": "log.tsv"}

_CHUNK_ROWS = 1 << 17
_GROUP_ROWS = 1 << 20  # pyarrow's own default.
# Each column's share of blank cells is one of these, in turn.
_BLANK_COUNTS, _BLANK_IDS = (0.45, 0.0, 0.2, 0.2, 0.03), (0.0, 0.0, 0.03, 0.0, 0.4)
_HEX_PAIRS = np.frombuffer(b"".join(b"%02x" % byte for byte in range(256)), np.uint16)


def write_log(folder: Path, rows: int, formats: Sequence[str]) -> int:
    """Writes the same rows in each of the formats. Returns the number of clicks."""

    def make(start: int) -> tuple[pa.Table, pa.Buffer]:
        table, text = _chunk(start, min(_CHUNK_ROWS, rows - start)), pa.BufferOutputStream()
        if "text" in formats:
            form = pyarrow.csv.WriteOptions(
                include_header=False, delimiter="\t", quoting_style="none"
            )
            pyarrow.csv.write_csv(table, text, form)
        return table, text.getvalue()

    folder.mkdir()
    starts, threads = (start for start in range(0, rows, _CHUNK_ROWS)), count_threads()
    clicks, group = 0, []
    with ExitStack() as stack:
        raw = stack.enter_context((folder / NAMES["text"]).open("wb"))
        parquet = stack.enter_context(
            pq.ParquetWriter(folder / NAMES["parquet"], _chunk(0, 1).schema)
        )
        chunks = stack.enter_context(
            closing(in_order(make, starts, threads=threads, ahead=threads))
        )
        for table, text in chunks:
            clicks += int(table["label"].to_numpy().sum())
            raw.write(text)
            group += [table] * ("parquet" in formats)
            if sum(map(len, group)) >= _GROUP_ROWS:
                parquet.write_table(pa.concat_tables(group))
                group.clear()
        if group:
            parquet.write_table(pa.concat_tables(group))
    return clicks


def _chunk(start: int, rows: int) -> pa.Table:
    """Each id has an effect on the click, so that a model which learns can be told."""
    random, columns = np.random.default_rng(start), {}
    logits = np.full(rows, -1.3)
    for place, name in enumerate(CRITEO_COUNTS):
        counts = np.exp(random.normal(1 + place % 4, 1.5, rows)).astype(np.int64)
        is_blank = random.random(rows) < _BLANK_COUNTS[place % len(_BLANK_COUNTS)]
        columns[name] = pa.array(counts, mask=is_blank)
    for place, (name, size) in enumerate(zip(CRITEO_IDS, DLRM_ROWS, strict=True)):
        span = (size + 1) ** (1 - EXPONENT) - 1
        ranks = ((1 + span * random.random(rows)) ** (1 / (1 - EXPONENT))).astype(np.uint32)
        ids = (ranks + np.uint32(place << 24)) * np.uint32(0x9E3779B1)
        is_present = random.random(rows) >= _BLANK_IDS[place % len(_BLANK_IDS)]
        logits += is_present * (ids / 2**32 - 0.5)
        columns[name] = _hex(ids, is_present)
    labels = (random.logistic(size=rows) < logits).astype(np.int64)
    return pa.table({"label": labels, **columns})


def _hex(ids: NDArray[np.uint32], is_present: NDArray[np.bool_]) -> pa.Array:
    ends = np.zeros(len(ids) + 1, np.int32)
    np.cumsum(8 * is_present, out=ends[1:])
    valid, text = (
        np.packbits(is_present, bitorder="little"),
        _HEX_PAIRS[ids[is_present].view(np.uint8)],
    )
    return pa.Array.from_buffers(pa.string(), len(ids), [*map(pa.py_buffer, (valid, ends, text))])
