import numpy as np
import pytest
from sklearn import metrics

from heterps_trainers import metrics as click_metrics
from heterps_trainers.metrics import ScoreHistogram, Scores


def histogram_of(labels, logits, pieces=1) -> ScoreHistogram:
    histogram = ScoreHistogram()
    for piece in np.array_split(np.array([labels, logits], np.float32), pieces, axis=1):
        histogram.add(*piece)
    return histogram


def drawn(count, decimals=8, spread=1.0):
    random = np.random.default_rng(0)
    logits = random.normal(size=count).round(decimals)
    labels = random.logistic(size=count) < logits
    return labels, (spread * logits).astype(np.float32).astype(np.float64)


@pytest.mark.parametrize("decimals", [0, 1, 8])
def test_scores_match_scikit_learn_with_and_without_ties(decimals):
    labels, logits = drawn(5000, decimals)
    scores = histogram_of(labels, logits, 7).scores()
    assert scores.auc == pytest.approx(metrics.roc_auc_score(labels, logits), abs=1e-12)
    assert scores.logloss == pytest.approx(metrics.log_loss(labels, 1 / (1 + np.exp(-logits))))


@pytest.mark.parametrize("spread", [1, 1e-6])
def test_many_samples_take_bounded_memory_and_hardly_change_the_auc(monkeypatch, spread):
    monkeypatch.setattr(click_metrics, "MOST_LEVELS", 4096)
    labels, logits = drawn(200_000, spread=spread)
    histogram = histogram_of(labels, logits, 150)
    assert len(histogram._levels) + histogram._waiting_samples <= 2 * 4096
    assert histogram.scores().auc == pytest.approx(metrics.roc_auc_score(labels, logits), abs=2e-5)
    assert histogram.scores().auc == histogram_of(labels[::-1], logits[::-1], 3).scores().auc


def test_calibration_is_by_tenths():
    labels, logits = drawn(1000)
    tenths = np.argsort(logits).reshape(10, 100)
    expected = [
        (np.mean(1 / (1 + np.exp(-logits[tenth]))), labels[tenth].mean()) for tenth in tenths
    ]
    np.testing.assert_allclose(histogram_of(labels, logits).scores().calibration, expected)


def test_a_constant_prediction_has_auc_one_half():
    assert histogram_of([0, 0, 1], [0.0, -0.0, 0.0]).scores().auc == 0.5


@pytest.mark.parametrize("label", [0.0, 1.0])
def test_one_class_has_no_auc(label):
    assert histogram_of([label] * 3, range(3)).scores().auc is None


def test_log_loss_stays_exact_where_probabilities_saturate():
    assert histogram_of([0, 1], [1000, 1000]).scores().logloss == 500.0


def test_auc_decides_before_log_loss():
    assert Scores(0.8, 0.9).beats(Scores(0.7, 0.1))
    assert Scores(None, 0.1).beats(Scores(None, 0.2))
    assert not Scores(0.8, 0.1).beats(Scores(0.8, 0.1))
