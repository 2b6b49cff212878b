from dataclasses import replace

import numpy as np
import pytest

import heterps
from heterps_trainers.config import TrainConfig
from heterps_trainers.feeding.dataset import Dataset
from heterps_trainers.feeding.log import Log
from heterps_trainers.feeding.parts import ALONE
from heterps_trainers.learner import DivergedError
from heterps_trainers.loop import evaluate, fit
from heterps_trainers.models import build_model
from heterps_trainers.reading.samples import Samples
from heterps_trainers.reading.schema import Feature, Kind, Schema

pytestmark = pytest.mark.usefixtures("one_thread")

SCHEMA = Schema("label", tuple(Feature(name, Kind.ID, name) for name in "ab"))


def make_log(a: np.ndarray, b: np.ndarray, labels: np.ndarray) -> Log:
    count, keys = len(labels), np.stack([a, b], axis=1).ravel()
    bags = np.ones((count, 2), np.int32), 2 * np.arange(count + 1), keys
    return Log.of(
        Samples(labels.astype(np.float32), np.empty((count, 0), np.float32), *bags), ALONE
    )


def xor_log(seed: int) -> Log:
    """Neither feature says anything alone, so only a model with interactions can learn it."""
    a, b = np.random.default_rng(seed).integers(0, 6, (2, 1000))
    return make_log(a, b, (a + b) % 2)


@pytest.fixture
def config() -> TrainConfig:
    return TrainConfig(batch_size=64, epochs=6)


@pytest.fixture
def alone(device: str) -> heterps.Communicator:
    return heterps.Communicator(device=device)


def test_the_model_learns_an_interaction(config: TrainConfig, alone: heterps.Communicator) -> None:
    model = build_model(SCHEMA, config, alone)
    history = fit(model, Dataset(SCHEMA, xor_log(0)), config)
    assert evaluate(model, xor_log(1)).auc > 0.99
    assert history.best.number == config.epochs


def test_early_stopping_leaves_the_model_at_its_best_epoch(
    config: TrainConfig, alone: heterps.Communicator
) -> None:
    # The better the model fits the training labels, the worse it does on their opposites.
    a, b = np.random.default_rng(0).integers(0, 6, (2, 1000))
    train, valid = make_log(a, b, a % 2), make_log(a, b, 1 - a % 2)
    model = build_model(SCHEMA, config, alone)
    history = fit(model, Dataset(SCHEMA, train, valid), config)
    assert history.best.number == 1
    assert len(history.epochs) == 1 + config.patience
    assert evaluate(model, valid) == history.best.valid != history.epochs[-1].valid


def test_scoring_unknown_keys_creates_no_rows(
    config: TrainConfig, alone: heterps.Communicator
) -> None:
    model = build_model(SCHEMA, config, alone)
    unknown = np.arange(100, 110)
    history = fit(
        model, Dataset(SCHEMA, xor_log(0), make_log(unknown, unknown, unknown % 2)), config
    )
    assert history.best.valid.logloss == pytest.approx(np.log(2), abs=0.02)
    assert model.count_keys() == 12


@pytest.mark.filterwarnings("ignore:.*not finite")
def test_divergence_is_an_error_and_not_a_score(
    config: TrainConfig, alone: heterps.Communicator
) -> None:
    config = replace(config, lr=1e30)
    with pytest.raises(DivergedError):
        fit(build_model(SCHEMA, config, alone), Dataset(SCHEMA, xor_log(0)), config)


@pytest.mark.parametrize(
    "setting",
    [
        {"epochs": 0},
        {"batch_size": -1},
        {"lr": float("nan")},
        {"seed": -1},
        {"dim": 4096},
        {"dense_lr": 1e39},
        {"shuffle_rows": 0},
        {"precision": "fp8"},
        {"hidden": "64,"},
        {"hidden": "64", "model": "lr"},
    ],
)
def test_a_bad_setting_is_named(setting: dict) -> None:
    with pytest.raises(ValueError, match=f"^{next(iter(setting))} is"):
        TrainConfig(**setting)


@pytest.mark.parametrize(
    ("samples", "size"), [(1, 512), (500_000, 512), (2**20, 2048), (10**9, 8192)]
)
def test_a_large_log_gets_larger_batches_unless_a_size_is_given(samples: int, size: int) -> None:
    assert TrainConfig().for_samples(samples).batch_size == size
    assert TrainConfig(batch_size=100).for_samples(samples).batch_size == 100
