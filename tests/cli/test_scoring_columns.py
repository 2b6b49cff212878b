"""Columns that `heterps_trainers.load` or the server's scorer gets are scored as in files."""

import copy
import datetime
import io
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jobs
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from torch.utils._pytree import tree_leaves
from train_runs import command, run

import heterps
import heterps_trainers
from heterps.cli.trained_scorer import trained_scorer
from heterps.serving.settings import Limits
from heterps_trainers.config import MODEL_NAMES

pytestmark = pytest.mark.usefixtures("one_thread")

STORED = Path(__file__).with_name("stored") / "record2"
ROWS = 120
LONG = [2**62 + 977 * number * 2**20 + 1 for number in range(20)]
DEVICES = [uuid.UUID(int=(2**127 // 3 + number) * 7919 % 2**128) for number in range(5)]


def make_columns():
    """Python's values of every kind of column, with None for a blank."""
    draw = np.random.default_rng(0)

    def choose(values, blanks=0.1):
        places = draw.integers(len(values), size=ROWS)
        return [None if draw.random() < blanks else values[place] for place in places]

    return {
        "label": choose([0, 1], 0),
        "user": choose(["ann", "bob", "cé", "dan", "eve"]),
        "item": choose(range(1, 30)),
        "long": choose(LONG),
        "mobile": choose([True, False]),
        "device": choose(DEVICES),
        "day": choose([datetime.date(2024, 3, day) for day in range(1, 20)]),
        "price": choose([0.5, 1.25, 30.0, -2.75]),
        "tags": choose([["a"], ["a", "b"], ["b", "c", "d"], []], 0),
        "vector": choose([[0.5, 1.5], [2.5, -0.25], [0.125, 7.5]], 0),
    }


COLUMNS = make_columns()


def as_text(value):
    if isinstance(value, list):
        return "|".join(map(str, value))
    return "" if value is None else str(value)


TEXTS = {name: [*map(as_text, values)] for name, values in COLUMNS.items()}


def train(log, model="dlrm", *options):
    out = log.with_name(f"{log.name}-{model}")
    settings = ["--epochs=2", "--dim=4", "--lr=0.5", "--dense-lr=0.02", "--batch-size=20"]
    run(log, f"--model={model}", *settings, *options, "--out", out)
    return out


def predicted(model, log):
    expected = np.loadtxt(io.StringIO(command("predict", model, log)[0]), np.float32, skiprows=1)
    assert len({*expected.round(4)}) > 10
    return expected


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A function from a model's name to its folder, and what `heterps predict` gives for TEXTS."""
    log, made = tmp_path_factory.mktemp("columns") / "log.csv", {}
    pd.DataFrame(TEXTS).to_csv(log, index=False)

    def get(name="dlrm"):
        if name not in made:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("heterps_trainers.run.draw", lambda *_: True)
                made[name] = (out := train(log, name)), predicted(out, log)
        return made[name]

    return get


@pytest.fixture(scope="module")
def model(trained):
    with heterps_trainers.load(trained()[0], device="cpu") as loaded:
        yield loaded


def scorer_of(path, loaded, change=lambda extra, dense: None):
    """The server's scorer, on the rows of a loaded model."""
    tables = loaded.module.embeddings

    def bags(configs):
        module = heterps.EmbeddingBagCollection(configs, share=tables).eval()
        return lambda batch: module(batch).values()

    extra, state = heterps.read_extra(path), loaded.module.state_dict()
    dense = {name: each.cpu() for name, each in state.items() if not name.startswith("embeddings.")}
    change(extra, dense)
    return trained_scorer(extra, dense, loaded.module.device, bags)


@pytest.fixture(scope="module")
def scorer(trained, model):
    return scorer_of(trained()[0], model)


def as_bytes(texts):
    return np.vectorize(str.encode, [object])(np.array(texts, object))


def request(rows=slice(None), **changed):
    return {name: as_bytes(texts[rows]) for name, texts in TEXTS.items()} | changed


def score(scorer, *requests, keys=2**20):
    prepared = [scorer.prepare(each, Limits(keys=keys)) for each in requests]
    scores = [each["probability"] for each in scorer.score(prepared)]
    assert [each.shapes for each in prepared] == [{"probability": each.shape} for each in scores]
    return scores


def assert_close(found, expected):
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected, atol=2e-6, strict=True)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_each_model_gives_what_heterps_predict_gives(trained, name, device):
    path, expected = trained(name)
    with heterps_trainers.load(path, device=device) as loaded:
        assert_close(loaded.predict(COLUMNS)["probability"], expected)
        before = torch.get_rng_state()
        scorer = scorer_of(path, loaded)
        assert torch.equal(torch.get_rng_state(), before)
        parts = score(scorer, request(slice(50)), request(slice(0)), request(slice(50, None)))
        assert_close(np.concatenate(parts), expected)


def padded(lists, blank):
    return [[*items, *[blank] * (3 - len(items))] for items in lists]


def with_blank(name, blank, convert=lambda value: value):
    return [blank if value is None else convert(value) for value in COLUMNS[name]]


def other_forms():
    """Each is a column's name, and its values as some program holds them."""
    for name, values in COLUMNS.items():
        yield name, TEXTS[name]
        yield name, np.array(TEXTS[name])
        yield name, pd.Series(TEXTS[name], dtype="category")
        yield name, pd.Series(values, dtype=object)
        yield name, tuple(with_blank(name, pd.NA))
        yield name, with_blank(name, float("nan"))
        yield name, with_blank(name, "")
        if name != "device":
            yield name, pa.chunked_array([pa.array(values)[:7], pa.array(values)[7:]])
    yield "user", with_blank("user", None, str.encode)
    yield "item", pd.Series(COLUMNS["item"])  # Floats, with NaN.
    yield "item", torch.tensor(with_blank("item", np.nan), dtype=torch.bfloat16)[:, None]
    yield "item", np.ma.masked_equal(np.array(with_blank("item", 0), ">i2"), 0)
    yield "item", [each if row % 2 else as_text(each) for row, each in enumerate(COLUMNS["item"])]
    yield "long", pd.array(COLUMNS["long"], "UInt64")
    yield "mobile", pd.Series(COLUMNS["mobile"], dtype="boolean")
    yield "device", with_blank("device", None, lambda device: device.bytes)
    yield "day", pd.to_datetime(pd.Series(COLUMNS["day"]))
    yield "day", np.array(COLUMNS["day"], "datetime64[m]")
    yield "price", torch.tensor(with_blank("price", np.nan), requires_grad=True)
    yield "tags", np.array(padded(COLUMNS["tags"], ""))
    yield "tags", [*map(np.array, COLUMNS["tags"])]
    yield "tags", [*map(str, COLUMNS["tags"])]
    yield "vector", np.array(COLUMNS["vector"], np.float16)
    yield "vector", [*map(torch.tensor, COLUMNS["vector"])]


def test_every_form_of_a_column_gives_the_same(trained, model):
    expected = trained()[1]
    for name, values in other_forms():
        found = model.predict(COLUMNS | {name: values})["probability"]
        assert np.array_equal(found, expected), (name, values)


def test_tables_of_pandas_and_arrow_are_read_in_batches(trained, model, monkeypatch):
    monkeypatch.setattr("heterps_trainers.trained._BATCH_ROWS", 50)
    frame = pd.DataFrame(TEXTS).rename(columns=str.upper).assign(other=object())
    for table in frame, pa.table(TEXTS), pa.record_batch(TEXTS):
        assert_close(model.predict(table)["probability"], trained()[1])
    assert model.predict(frame[:0])["probability"].shape == (0,)
    with pytest.raises(ValueError, match=r"^row 119: column 'price' holds 'x', which is not a"):
        model.predict(TEXTS | {"price": [*TEXTS["price"][1:], "x"]})


def test_one_row_is_repeated_against_the_others(model, scorer):
    single = {
        "user": "ann",
        "tags": [["a", "b"]],
        "price": 1.25,
        "vector": [[0.5, 1.5]],
        "day": None,
    }
    whole = {name: (one if type(one) is list else [one]) * ROWS for name, one in single.items()}
    expected = model.predict(COLUMNS | whole)["probability"]
    assert_close(model.predict(COLUMNS | single)["probability"], expected)
    arrays = {"user": as_bytes("ann"), "tags": as_bytes([["a", "b"]]), "day": as_bytes([""])}
    arrays |= {"price": np.array([[1.25]]), "vector": np.array([[0.5, 1.5]], np.float32)}
    assert_close(score(scorer, request(), request(**arrays))[1], expected)


BAD = [
    ({"item": np.arange(3)}, "column 'item' has 3 rows, and .* has 120; give all"),
    ({"item": np.ones((1, ROWS))}, r"column 'item' has shape \[1, 120\]; give \[rows\]"),
    ({"ITEM": np.array(1)}, "column 'item' is given twice"),
    (
        {"long": np.array(LONG * 6, float)},
        "row 0: column 'long' .* rounded like a float; .*numbers$",
    ),
    ({"item": np.where(np.arange(ROWS) == 7, 0.5, 1)}, "row 7: column 'item' holds '0.5', a frac"),
    ({"price": np.array(np.inf)}, "column 'price' holds 'inf', which is not a finite .* blank$"),
    ({"price": as_bytes("1,234")}, "column 'price' holds '1,234', .* like 1234 or 1.2340$"),
    ({"vector": np.ones((1, 3))}, "column 'vector' holds '1', past the count .* shorten it$"),
    ({"user": as_bytes("ANN")}, "column 'user' has changed its form: .* letter case"),
    ({"day": as_bytes("20240304")}, "column 'day' has changed its form: .* dates like YYYY-NN-NN"),
    ({"tags": as_bytes("a;b")}, "column 'tags' has changed its form: .* parted by ';'"),
    ({"long": np.array(LONG * 6) - 1}, "column 'long' has changed its form: .* look rounded"),
]


def test_a_bad_column_is_named_without_a_file_or_a_flag(model, scorer):
    lacking = {name: values for name, values in request().items() if name != "user"}
    cases = [(request(**changed), message) for changed, message in BAD]
    for inputs, message in [*cases, (lacking, "the columns lack 'user', which the model")]:
        with pytest.raises(ValueError, match=message) as in_process:
            model.predict(inputs)
        with pytest.raises(heterps.ServerError, match=message) as served:
            score(scorer, inputs)
        assert served.value.status == 400
        assert "--" not in f"{in_process.value}{served.value}"
    for values in [{"a": 1}], [["a"], "a|b"] * 60, [[["a"]]], object(), np.array(1j):
        with pytest.raises(ValueError, match="column 'tags' cannot be read"):
            model.predict(COLUMNS | {"tags": values})
    with pytest.raises(TypeError, match="columns is a list"):
        model.predict([COLUMNS])


def test_new_ids_and_accepted_changes_read_as_no_value(trained, model, scorer):
    expected = model.predict(COLUMNS | {"user": None})["probability"]
    assert_close(score(scorer, request(user=as_bytes("Zoe-1")))[0], expected)
    storage = heterps.Storage(2**26)
    with heterps_trainers.load(
        trained()[0], device="cpu", storage=storage, accept_changed=["User"]
    ) as loaded:
        assert_close(loaded.predict(COLUMNS | {"user": "ANN"})["probability"], expected)
    with pytest.raises(heterps.StateError):
        loaded.predict(COLUMNS)


def test_a_request_past_the_limit_is_refused_before_its_keys_are_made(scorer, monkeypatch):
    def refusal(keys, **changed):
        with pytest.raises(heterps.ServerError, match="raise --max-keys") as caught:
            score(scorer, request(**changed), keys=keys)
        assert caught.value.status == 413
        return str(caught.value)

    assert score(scorer, request(), keys=1400)
    assert "1,200 bags" in refusal(1199)
    assert "keys, once" in refusal(1400, tags=as_bytes("a|" * 20))
    monkeypatch.setattr("heterps_trainers.reading.in_memory.encode", None)
    assert "elements" in refusal(1400, tags=np.ones((1, 1400)))
    for cell in "a|" * 6000, f"[{'a,' * 6000}]":
        assert "separators in its lists" in refusal(1400, tags=as_bytes(cell))


def test_a_record_that_does_not_fit_the_dense_state_is_refused(trained, model):
    assert trained_scorer({"trainer": "mine"}, {}, torch.device("cpu"), None) is None
    for change, message in [
        (lambda extra, _: extra["config"].update(hidden="9999," * 200 + "1"), "the shape of"),
        (lambda extra, _: extra["schema"]["features"][0].update(item=-1), "impossible width"),
        (lambda extra, _: extra.pop("progress"), "progress"),
        (lambda extra, _: extra.update(trainer=99), "upgrade heterps"),
        (lambda _, dense: dense.pop("top.0.bias"), "the shape of 'top.0.bias' is None"),
        (lambda _, dense: dense.update({"top.0.bias": dense["top.0.bias"] / 0}), "finite"),
    ]:
        with pytest.raises(heterps.CheckpointError, match=message):
            scorer_of(trained()[0], model, change)


def test_threads_share_a_model(trained, model):
    parts = [{name: values[row::4] for name, values in COLUMNS.items()} for row in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for row, found in enumerate(pool.map(model.predict, parts)):
            assert_close(found["probability"], trained()[1][row::4])


@jobs.on_ranks(devices=["cpu"], layouts=["1x3"], routes=["direct"], launchers=["torchrun"])
def test_one_rank_of_a_job_loads_a_model_alone(job):
    if torch.distributed.get_rank() == 1:
        with heterps_trainers.load(STORED / "bytes", device="cpu") as loaded:
            found = loaded.predict(pyarrow.parquet.read_table(STORED / "bytes.parquet"))
        assert_close(found["probability"], np.loadtxt(STORED / "bytes.csv", "f4", skiprows=1))


def test_weighted_ids_come_as_text_or_as_mappings(tmp_path):
    bags = [{row % 7: 0.5, 10 + row % 5: 3.0} if row % 9 else {} for row in range(60)]
    texts = [" ".join(f"{id}:{weight}" for id, weight in bag.items()) for bag in bags]
    log = tmp_path / "log.libsvm"
    log.write_text("".join(f"{row % 2} {text}\n" for row, text in enumerate(texts)))
    expected = predicted(path := train(log, "fm"), log)
    pairs = [[*bag.items()] for bag in bags]
    with heterps_trainers.load(path, device="cpu") as loaded:
        listed = [str(text.split()) for text in texts]  # As `Client.predict` sends lists.
        for values in (
            texts,
            listed,
            bags,
            pairs,
            pa.array(pairs, pa.map_(pa.int64(), pa.float64())),
        ):
            assert_close(loaded.predict({"features": values})["probability"], expected)
        tokens = as_bytes(padded(map(str.split, texts), ""))
        assert_close(score(scorer_of(path, loaded), {"features": tokens})[0], expected)
        for bad in ["", "3:1", "1 3:0.5"], ["", "3:1", "3:0.5 1"], [[], [], [1, 0, 1]]:
            with pytest.raises(ValueError, match="row 2: column 'features' holds '1', and its ids"):
                loaded.predict({"features": bad})


def test_the_id_0_is_none_for_a_model_of_multislot(tmp_path):
    slots = np.array([[1 + row % 7, row % 3 * 10] for row in range(60)])
    log = tmp_path / "log.txt"
    log.write_text("".join(f"1 {row % 2} 2 {a} {b}\n" for row, (a, b) in enumerate(slots)))
    expected = predicted(path := train(log, "fm"), log)
    with heterps_trainers.load(path, device="cpu") as loaded:
        for values in slots, [*map(str, slots.tolist())], pa.array([[*bag, None] for bag in slots]):
            assert_close(loaded.predict({"slot2": values})["probability"], expected)


def test_models_of_the_first_release_score_as_they_did():
    text = pd.read_csv(STORED / "text.tsv", sep="\t", dtype=str)
    binary = pyarrow.parquet.read_table(STORED / "bytes.parquet").to_pydict()
    for name, columns in ("text", text), ("bytes", binary):
        expected = np.loadtxt(STORED / f"{name}.csv", np.float32, skiprows=1)
        with heterps_trainers.load(STORED / name, device="cpu") as loaded:
            assert_close(loaded.predict(columns)["probability"], expected)
            inputs = {column: as_bytes([*map(str, each)]) for column, each in columns.items()}
            if name == "bytes":
                inputs["user"] = np.array([user.bytes for user in columns["user"]], object)
            assert_close(score(scorer_of(STORED / name, loaded), inputs)[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_each_model_exports_for_any_number_of_rows(trained, name):
    path, expected = trained(name)
    with heterps_trainers.load(path, device="cpu") as loaded:
        frozen = copy.deepcopy(heterps.for_inference(loaded.module))
        example, inputs = loaded.encode(request(slice(7))), loaded.encode(COLUMNS)
    sizes = torch.export.AdditionalInputs()
    sizes.add(example)
    sizes.add(inputs)
    program = torch.export.export(frozen, example, dynamic_shapes=sizes)
    assert_close(program.module()(*inputs).sigmoid().numpy(force=True), expected)
    if name == "dlrm":
        pytest.importorskip("onnxscript")
        pytest.importorskip("onnxruntime")
        (logits,) = torch.onnx.export(program, verbose=False)(*tree_leaves(inputs))
        assert_close(logits.sigmoid().numpy(), expected)
