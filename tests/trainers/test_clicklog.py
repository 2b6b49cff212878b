from itertools import chain

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from heterps_trainers.clicklog import Bags, ClickLog

FEATURES = ("a", "b", "c")
Sample = tuple[list[int], ...]
bag = st.lists(st.integers(-(2**63), 2**63 - 1), max_size=3)
samples = st.lists(st.tuples(bag, bag, bag), min_size=1, max_size=8)


def make_log(rows: list[Sample]) -> ClickLog:
    columns = {
        name: Bags(np.array([*chain(*bags)], np.int64), np.array([*map(len, bags)], np.int32))
        for name, bags in zip(FEATURES, zip(*rows, strict=True), strict=True)
    }
    return ClickLog.from_columns(np.array([len(row[0]) % 2 for row in rows], np.float32), columns)


@settings(deadline=None)
@given(samples, samples, st.data())
def test_batches_hold_the_chosen_samples_feature_major(
    first: list[Sample], second: list[Sample], data: st.DataObject
) -> None:
    rows = first + second
    log = ClickLog.concatenate([make_log(first), make_log(second)])
    chosen = np.array(data.draw(st.lists(st.integers(0, len(rows) - 1))), np.int64)
    expected = [rows[row][feature] for feature in range(len(FEATURES)) for row in chosen]

    selected = log.select(chosen)
    assert selected.labels.tolist() == [len(rows[row][0]) % 2 for row in chosen]
    for batch in (log.batch(chosen), selected.batch(np.arange(len(chosen)))):
        assert batch.keys.tolist() == [*chain(*expected)]
        assert batch.lengths.ravel().tolist() == [*map(len, expected)]
