"""A synthetic click log whose true click probabilities, and so its best possible AUC, are known."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .feeding.dataset import Dataset
from .feeding.log import Log
from .feeding.parts import Place
from .metrics import ScoreHistogram
from .reading.samples import Samples
from .reading.schema import USUAL_SEPARATORS, Feature, Kind, Schema

_TRAIN_ROWS, _VALID_ROWS, _TEST_ROWS = 200_000, 20_000, 20_000
_USERS, _ITEMS, _SITES, _TAGS = 500, 200, 30, 20
_MAX_TAGS = 4
_BASE_LOGIT = -2.0

_KINDS = {"item": Kind.ID, "site": Kind.ID, "tags": Kind.LIST, "user": Kind.ID}
_SCHEMA = Schema(
    "label", tuple(Feature(name, kind, name, USUAL_SEPARATORS) for name, kind in _KINDS.items())
)


@dataclass(frozen=True)
class Demo:
    """A generated dataset, and the AUC that the true probabilities score on its test rows."""

    dataset: Dataset
    best_possible_auc: float | None


@dataclass(frozen=True)
class _Draws:
    """For each draw of an id: its key, what it adds to the logit, and its factor in an affinity."""

    keys: NDArray[np.int64]
    effects: NDArray[np.float64]
    tastes: NDArray[np.float64]


def generate_demo(seed: int, place: Place) -> Demo:
    """Draws each click from a logit that adds its ids' effects and a user-item affinity."""
    random = np.random.default_rng(seed)
    rows = _TRAIN_ROWS + _VALID_ROWS + _TEST_ROWS
    tag_counts = random.integers(0, _MAX_TAGS + 1, rows, dtype=np.int32)
    user, item, site = (_draw(random, ids, rows) for ids in (_USERS, _ITEMS, _SITES))
    tags = _draw(random, _TAGS, int(tag_counts.sum()))

    tag_sums = np.bincount(np.repeat(np.arange(rows), tag_counts), tags.effects, minlength=rows)
    logits = _BASE_LOGIT + user.effects + item.effects + site.effects
    logits += tag_sums / np.maximum(tag_counts, 1) + user.tastes * item.tastes
    labels = (random.logistic(size=rows) < logits).astype(np.float32)

    lengths = np.ones((rows, len(_KINDS)), np.int32)
    lengths[:, [*_KINDS].index("tags")] = tag_counts
    features = np.repeat(np.tile(np.arange(len(_KINDS)), rows), lengths.ravel())
    keys = np.empty(len(features), np.int64)
    for feature, draws in enumerate((item, site, tags, user)):
        keys[features == feature] = draws.keys
    starts = np.concatenate([[0], np.cumsum(lengths.sum(axis=1))])
    samples = Samples(labels, np.empty((rows, 0), np.float32), lengths, starts, keys)

    parts = np.split(np.arange(rows), [_TRAIN_ROWS, _TRAIN_ROWS + _VALID_ROWS])
    train, valid, test = (Log.of(Samples.select([samples], part), place) for part in parts)
    truth = ScoreHistogram()
    truth.add(labels[parts[-1]], logits[parts[-1]].astype(np.float32))
    return Demo(Dataset(_SCHEMA, train, valid, test), truth.scores().auc)


def _draw(random: np.random.Generator, ids: int, count: int) -> _Draws:
    """Makes `ids` random 64-bit ids, and draws from them with a popularity that follows Zipf."""
    keys = random.integers(-(2**63), 2**63, ids, dtype=np.int64)
    effects = random.normal(0.0, 0.7, ids)
    tastes = random.normal(0.5, 1.0, ids)
    popularity = 1.0 / np.arange(10, ids + 10)
    drawn = random.choice(ids, count, p=popularity / popularity.sum())
    return _Draws(keys[drawn], effects[drawn], tastes[drawn])
