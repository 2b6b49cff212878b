from dataclasses import replace

import numpy as np
import pytest
import torch

import heterps
from heterps_trainers.clicklog import Bags, ClickLog
from heterps_trainers.config import TrainConfig
from heterps_trainers.learner import DivergedError
from heterps_trainers.loop import evaluate, fit
from heterps_trainers.models import build_model
from heterps_trainers.share import Share

FEATURES = ("a", "b")


def make_log(a: np.ndarray, b: np.ndarray, labels: np.ndarray) -> Share:
    ones = np.ones(len(labels), np.int32)
    columns = {"a": Bags(a, ones), "b": Bags(b, ones)}
    return Share.of(ClickLog.from_columns(labels.astype(np.float32), columns))


def xor_log(seed: int, *, flipped: bool = False) -> Share:
    """Neither feature says anything alone, so only a model with interactions can learn it."""
    a, b = np.random.default_rng(seed).integers(0, 6, (2, 1000))
    return make_log(a, b, (a + b + flipped) % 2)


@pytest.fixture
def config() -> TrainConfig:
    return TrainConfig(batch_size=64, epochs=6)


@pytest.fixture
def alone(device: str) -> heterps.Communicator:
    return heterps.Communicator(device=device)


def test_deepfm_adds_linear_pairwise_and_deep_terms(
    config: TrainConfig, alone: heterps.Communicator
) -> None:
    model = build_model(["a", "b", "c"], replace(config, dim=4), alone).eval()
    rows = torch.randn(3, 5, generator=torch.Generator().manual_seed(0)).to(model.device)
    keys = torch.tensor([7, 8, 9], device=model.device)
    for index, name in enumerate(model.features):
        model.embeddings.comm.build_ps(name, keys[index : index + 1], rows[index : index + 1])

    logit = model(heterps.SparseBatch(model.features, keys, torch.ones_like(keys)))
    a, b, c = rows[:, 1:]
    expected = rows[:, 0].sum() + a @ b + a @ c + b @ c + model.mlp(torch.cat([a, b, c]))
    torch.testing.assert_close(logit, expected)


def test_the_model_learns_an_interaction(config: TrainConfig, alone: heterps.Communicator) -> None:
    model = build_model(FEATURES, config, alone)
    history = fit(model, xor_log(0), None, config)
    assert evaluate(model, xor_log(1)).auc > 0.99
    assert history.best.number == config.epochs


def test_early_stopping_leaves_the_model_at_its_best_epoch(
    config: TrainConfig, alone: heterps.Communicator
) -> None:
    # The better the model fits the training labels, the worse it does on their opposites.
    valid = xor_log(1, flipped=True)
    model = build_model(FEATURES, config, alone)
    history = fit(model, xor_log(0), valid, config)
    assert history.best.number == 1
    assert len(history.epochs) == 1 + config.patience
    assert evaluate(model, valid) == history.best.valid != history.epochs[-1].valid


def test_scoring_unknown_keys_creates_no_rows(
    config: TrainConfig, alone: heterps.Communicator
) -> None:
    model = build_model(FEATURES, config, alone)
    unknown = np.arange(100, 110)
    history = fit(model, xor_log(0), make_log(unknown, unknown, unknown % 2), config)
    assert history.best.valid.logloss == pytest.approx(np.log(2), abs=0.02)
    assert model.count_keys() == 12


@pytest.mark.filterwarnings("ignore:.*not finite")
def test_divergence_is_an_error_and_not_a_score(
    config: TrainConfig, alone: heterps.Communicator
) -> None:
    config = replace(config, lr=1e30)
    with pytest.raises(DivergedError):
        fit(build_model(FEATURES, config, alone), xor_log(0), None, config)


@pytest.mark.parametrize(
    "setting",
    [
        {"epochs": 0},
        {"batch_size": -1},
        {"lr": float("nan")},
        {"seed": -1},
        {"dim": 4096},
        {"dense_lr": 1e39},
    ],
)
def test_a_bad_setting_is_named(setting: dict) -> None:
    with pytest.raises(ValueError, match=f"^{next(iter(setting))} is"):
        TrainConfig(**setting)
