import numpy as np
import pytest
from click_logs import contents, hashed, read

from heterps_trainers import key_of


def test_an_id_has_the_key_that_training_gives_its_cell(tmp_path):
    ids = ["alice", " Zoë ", "007", "-1", "7.0", "TRUE", "1234e567", "2024-05-01T00:00:00Z"]
    found = contents(read(tmp_path, "label,id\n" + "".join(f"1,{text}\n" for text in ids)))
    assert [[key_of(text)] for text in ids] == found["id"]
    assert key_of("alice") == hashed("alice")


def test_a_whole_number_is_taken_as_its_text():
    assert [*map(key_of, (7, np.int64(-5), 2**64 - 1, 2**64))] == [7, -5, -1, hashed(str(2**64))]


@pytest.mark.parametrize(
    ("id", "error"), [("", ValueError), (" NA", ValueError), (None, TypeError), (7.0, TypeError)]
)
def test_what_is_no_id_is_refused(id, error):
    with pytest.raises(error):
        key_of(id)
