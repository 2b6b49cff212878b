import itertools

import numpy as np
import pytest
import torch
from click_logs import read
from helpers import assert_same_bits, copied_state

import heterps
from heterps_trainers import replay
from heterps_trainers.config import MODEL_NAMES, TrainConfig
from heterps_trainers.feeding.batches import load
from heterps_trainers.feeding.windows import Order, cut
from heterps_trainers.learner import Learner
from heterps_trainers.loop import fit
from heterps_trainers.models import MODELS, build_model
from heterps_trainers.reading.schema import Feature, Kind, Schema

KINDS = {"a": Kind.ID, "b": Kind.ID, "c": Kind.NUMBER}
SCHEMA = Schema("label", tuple(Feature(name, kind, name) for name, kind in KINDS.items()))
GAIN = 20

pytestmark = pytest.mark.usefixtures("one_thread")


def one_sample(name, device):
    """A model, its rows for one sample, and that sample's logit."""
    model = build_model(
        SCHEMA, TrainConfig(name, dim=4), heterps.Communicator(device=device)
    ).eval()
    width = {"lr": 1, "dcn": 4, "dlrm": 4}.get(name, 5)
    rows, keys = torch.randn(3, width).to(device), torch.tensor([7, 8, 9], device=device)
    for place, table in enumerate(KINDS):
        model.embeddings.comm.build_ps(table, keys[place : place + 1], rows[place : place + 1])
    number = torch.tensor([[1 - np.e**4]], device=device)  # It is squashed to -1.
    return model, rows, model(heterps.SparseBatch([*KINDS], keys, torch.ones_like(keys)), number)[0]


def test_every_name_has_a_model():
    assert tuple(MODELS) == MODEL_NAMES


@pytest.mark.parametrize("name", ["lr", "fm", "deepfm"])
def test_linear_pairwise_and_deep_terms_add_up(name, device):
    model, rows, logit = one_sample(name, device)
    a, b, c = rows[:, 1:]
    expected = GAIN * rows[:, 0].sum() + a @ b + a @ c + b @ c
    if name == "deepfm":
        expected = expected + model.mlp(torch.cat([a, b, c])[None])[0]
    torch.testing.assert_close(logit, expected)


def test_dcn_crosses_the_input_with_each_layer(device):
    model, rows, logit = one_sample("dcn", device)
    first = torch.cat([rows.flatten(), rows.new_tensor([-1])])
    second = first * model.crosses[0](first) + first
    third = first * model.crosses[1](second) + second
    torch.testing.assert_close(logit, model.last(torch.cat([third, model.mlp(first)])[None])[0])


def test_dlrm_takes_the_product_of_each_pair_once(device):
    model, rows, logit = one_sample("dlrm", device)
    dense = model.bottom(rows.new_tensor([-1]))
    products = torch.stack([a @ b for a, b in itertools.combinations([dense, *2 * rows], 2)])
    torch.testing.assert_close(logit, model.top(torch.cat([dense, products])[None])[0])


def xor_log(tmp_path, form, rows=3000):
    """Neither id says anything alone. Bags and numbers vary, so each batch has its own shape."""
    draws = np.random.default_rng(0).integers(0, 6, (rows, 3))
    line = {
        "csv": lambda a, b, n: f"{(a + b) % 2},{a},{b},{'x|' * n},{f'{n}.5' * (n % 2)}\n",
        "libfm": lambda a, b, n: f"{(a + b) % 2} {a}:1 {6 + b}:1 {'20:0.1 ' * n}\n",
    }[form]
    return read(
        tmp_path, "label,a,b,tags,x\n" * (form == "csv") + "".join(line(*draw) for draw in draws)
    )


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_all_but_the_linear_model_learn_an_interaction(tmp_path, device, name, precision):
    dataset = xor_log(tmp_path, "csv")
    config = TrainConfig(name, batch_size=64, epochs=6, patience=6, precision=precision, lr=0.05)
    model = build_model(dataset.schema, config, heterps.Communicator(device=device))
    auc = fit(model, dataset, config).best.valid.auc
    assert auc < 0.65 if name == "lr" else auc > 0.99


def test_a_factorization_machine_pairs_the_ids_of_a_weighted_bag(tmp_path, device):
    dataset, config = xor_log(tmp_path, "libfm"), TrainConfig("fm", batch_size=64, patience=20)
    model = build_model(dataset.schema, config, heterps.Communicator(device=device))
    assert fit(model, dataset, config).best.valid.auc > 0.99


def test_slot_dnn_counts_shows_and_clicks(tmp_path, device):
    dataset = read(tmp_path, "label,a\n1,7\n0,7\n1,7\n")
    config = TrainConfig("slot-dnn", epochs=1)
    model = build_model(dataset.schema, config, heterps.Communicator(device=device))
    fit(model, dataset, config)
    row = model.eval().embeddings({"a": torch.tensor([7])}).values()[0].tolist()
    assert row[:2] == pytest.approx([np.log(4), np.log(3 / 4)])
    assert row[2] > 0


def test_mixed_precision_multiplies_in_bfloat16_and_keeps_float32_weights(tmp_path, device):
    dataset, seen = xor_log(tmp_path, "csv", 100), set()
    config = TrainConfig("dlrm", epochs=1, precision="bf16")
    model = build_model(dataset.schema, config, heterps.Communicator(device=device))
    for place in (0, -1):
        model.top[place].register_forward_hook(
            lambda _, __, out, place=place: seen.add((place, out.dtype))
        )
    model.embeddings.register_forward_hook(lambda _, __, out: seen.add(out.values().dtype))
    fit(model, dataset, config)
    assert seen == {torch.bfloat16, (0, torch.bfloat16), (-1, torch.float32)}
    assert model.embeddings.output_dtype == torch.float32
    assert {weights.dtype for weights in model.parameters()} == {torch.float32}


def trained(dataset, config, device, prepare):
    model = build_model(dataset.schema, config, heterps.Communicator(device=device))
    prepare(learner := Learner(model, config))
    for epoch in range(2):
        selections = cut(dataset.train.parts, Order(config.batch_size, 1000, (epoch,)))
        for batch in learner.timed(load(selections, dataset.schema, model.device)):
            learner.step(batch)
        learner.synchronize()
    return learner, [copied_state(model), learner.progress.losses]


@pytest.mark.parametrize(("name", "form"), [("dlrm", "csv"), ("fm", "libfm"), ("slot-dnn", "csv")])
def test_the_filler_of_a_graph_changes_no_bit(tmp_path, device, name, form):
    class Padded:
        def run(self, step, batch):
            replay._fill(static := replay._with_room(batch), batch)
            step(replay._balanced(static))

    dataset, config = xor_log(tmp_path, form, 500), TrainConfig(name, batch_size=128)
    plain, padded = (
        trained(dataset, config, device, lambda learner, way=way: setattr(learner, "replay", way))[
            1
        ]
        for way in (None, Padded())
    )
    assert_same_bits(padded, plain)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("name", "form"), [*((name, "csv") for name in MODEL_NAMES), ("fm", "libfm")]
)
def test_replays_have_the_bits_of_eager_steps(tmp_path, gpu, monkeypatch, name, form, precision):
    monkeypatch.setattr(replay, "_HEADROOM", 0)
    monkeypatch.setattr(replay, "_LEAST_HEADROOM", 1)
    dataset = xor_log(tmp_path, form)
    config = TrainConfig(name, batch_size=128, precision=precision)
    _, expected = trained(dataset, config, gpu, lambda learner: setattr(learner, "replay", None))
    learner, found = trained(dataset, config, gpu, lambda learner: None)
    assert learner.replay.replays > learner.replay.captures > 1
    assert_same_bits(found, expected)
