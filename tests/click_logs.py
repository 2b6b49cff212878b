"""Small click logs, and what the trainer reads from them."""

import csv
import io
import os
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from heterps_trainers.feeding.batches import load
from heterps_trainers.feeding.dataset import Inputs, read_dataset
from heterps_trainers.feeding.parts import ALONE
from heterps_trainers.feeding.windows import Order, cut
from heterps_trainers.reading.formats import Options
from heterps_trainers.reading.hints import Hints


def real_data() -> Path:
    folder = os.environ.get("HETERPS_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("HETERPS_TEST_DATA does not name a folder of real click logs")
    return Path(folder)


def hashed(text: str) -> int:
    state = 0xCBF29CE484222325
    for byte in text.encode():
        state = (state ^ byte) * 0x100000001B3 % 2**64
    return state - 2**64 * (state >> 63)


def bucket(number: float) -> int:
    return int(np.float64(np.float32(number) + 0.0).view(np.int64)) >> 51


def write(folder: Path, content: str | bytes | dict | pa.Table, name: str = "log") -> Path:
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict | pa.Table):
        pq.write_table(pa.table(content), path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def as_csv(columns: dict[str, list], delimiter: str = ",") -> str:
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n")
    writer.writerows([columns, *zip(*columns.values(), strict=True)])
    return text.getvalue()


def log_of(folder: Path, name: str = "log", **columns) -> Path:
    """A CSV of these columns. Unless it is given, the label is a seeded coin's."""
    rows = len(next(iter(columns.values())))
    labels = np.random.default_rng(rows).integers(0, 2, rows).tolist()
    return write(folder, as_csv({"label": labels} | columns), name)


def prescan(*files, hints=None, options=None, seed=0, most_kept=10**6, place=ALONE, schema=None):
    """`files` are the training, validation and test files: each a path, or a list of them."""
    lists = [file if isinstance(file, list) else [file] for file in files]
    inputs = Inputs(*lists, hints=hints or Hints(), options=options or Options())
    with ExitStack() as stack:
        return read_dataset(
            inputs, stack, schema=schema, seed=seed, most_kept=most_kept, place=place
        )


def read(folder: Path, content, hints=None, **options):
    words = dict.fromkeys(("format", "columns", "decimal", "encoding")) | options
    return prescan(write(folder, content), hints=hints, options=Options.parse(**words))


def batches(dataset, log=None, order=None):
    cuts = cut((log or dataset.train).parts, order or Order(1000, 1000))
    with closing(load(cuts, dataset.schema, torch.device("cpu"))) as loaded:
        return list(loaded)


def contents(dataset, log=None, order=None, weights=False) -> dict[str, list]:
    """This rank's labels and each feature's bags, as the model gets them."""
    found = {name: [] for name in ("label", *dataset.schema.names)}
    for batch in batches(dataset, log, order):
        found["label"] += batch.labels.tolist()
        values = batch.features.weights_or_none() if weights else batch.features.values()
        bags = iter(values.split(batch.features.lengths().tolist()) if len(batch.labels) else ())
        for name in dataset.schema.names:
            found[name] += [next(bags).tolist() for _ in batch.labels]
    return found


def numbers(dataset) -> list[list[float | None]]:
    rows = torch.cat([batch.numbers for batch in batches(dataset)]).tolist()
    return [[None if np.isnan(value) else round(value, 3) for value in row] for row in rows]


def kinds(dataset) -> dict[str, str]:
    return {feature.name: feature.kind.value for feature in dataset.schema.features}


def criteo_row(label: str = "0", count: str = "5", first_id: str = "68fd1e64") -> str:
    return "\t".join([label, count, *[""] * 12, first_id, *[""] * 25])
