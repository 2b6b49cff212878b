"""Criteo's log as it is published, with all its oddities at once, from the file to the model."""

import numpy as np
import pytest
import torch
from click_logs import batches, bucket, contents, criteo_row, hashed, prescan, write

import heterps
from heterps_trainers.config import TrainConfig
from heterps_trainers.feeding.parts import Place, Source
from heterps_trainers.models import build_model
from heterps_trainers.reading.blocks import FileSequence
from heterps_trainers.reading.errors import DataError
from heterps_trainers.reading.files import LocalFile
from heterps_trainers.reading.formats import Options

COUNTS, IDS = ["", "0", "-1", "-2", "-3"], ["1234e567", "00000000", "", "1234e568", "0000e000"]
ROWS = [criteo_row(str(n % 2), *cells) for n, cells in enumerate(zip(COUNTS, IDS, strict=True))]
KEYS = [[hashed("1234e567")], [0], [], [hashed("1234e568")], [hashed("0000e000")]]


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize("end", ["\n", "\r\n", "\t\r\n"])
def test_ranks_share_the_rows_and_read_them_alike_without_labels(tmp_path, end):
    path = write(tmp_path, end.join(ROWS))
    bare = write(tmp_path, end.join(row[2:] for row in ROWS), "bare")
    for rank in range(2):
        dataset = prescan(path, place=Place(rank, 2))
        found = contents(dataset)
        assert found["c1"] == KEYS[rank::2]
        assert found["i1"] == [[bucket(float(count))] if count else [] for count in COUNTS[rank::2]]
        series = FileSequence(
            [LocalFile(bare)], dataset.schema.reader_options(Options(for_prediction=True))
        )
        unlabelled = Source(series, dataset.schema, Place(rank, 2), labelled=False)
        assert contents(dataset, unlabelled) == found | {"label": [0] * len(found["label"])}


@pytest.mark.usefixtures("any_block_size")
def test_a_bad_last_row_is_named_by_its_line(tmp_path):
    path = write(tmp_path, "\r\n".join([*ROWS, "", criteo_row(count="x")]))
    with pytest.raises(DataError, match=f"{path}, line 7: column 'i1' holds 'x'"):
        prescan(path)


@pytest.mark.parametrize("name", ["lr", "dlrm"])
def test_negative_and_missing_counts_give_finite_logits_that_differ_from_zeros(tmp_path, name):
    rows = [criteo_row(count=count) for count in (*COUNTS, "1e38")]
    dataset = prescan(write(tmp_path, "\n".join(rows)))
    model = build_model(dataset.schema, TrainConfig(name), heterps.Communicator(device="cpu"))
    (batch,) = batches(dataset)
    with torch.no_grad():
        logits = model(batch.features, batch.numbers).numpy()
    assert np.isfinite(logits).all()
    assert len({*logits}) == len(rows)
