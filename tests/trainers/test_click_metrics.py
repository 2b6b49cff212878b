import numpy as np
import pytest
from sklearn import metrics

from heterps_trainers.metrics import Scores, auc, log_loss


@pytest.mark.parametrize("decimals", [0, 1, 8])
def test_scores_match_scikit_learn_with_and_without_ties(decimals: int) -> None:
    random = np.random.default_rng(0)
    logits = random.normal(size=5000).round(decimals)
    labels = (random.logistic(size=5000) < logits).astype(np.float32)
    probabilities = 1 / (1 + np.exp(-logits))
    assert auc(labels, logits) == pytest.approx(metrics.roc_auc_score(labels, logits), abs=1e-12)
    assert log_loss(labels, logits) == pytest.approx(metrics.log_loss(labels, probabilities))


def test_a_constant_prediction_has_auc_one_half() -> None:
    assert auc(np.array([0.0, 0.0, 1.0]), np.zeros(3)) == 0.5


@pytest.mark.parametrize("label", [0.0, 1.0])
def test_one_class_has_no_auc(label: float) -> None:
    assert auc(np.full(3, label), np.arange(3.0)) is None


def test_log_loss_stays_exact_where_probabilities_saturate() -> None:
    assert log_loss(np.array([0.0, 1.0]), np.array([1000.0, 1000.0])) == 500.0


def test_auc_decides_before_log_loss() -> None:
    assert Scores(0.8, 0.9).beats(Scores(0.7, 0.1))
    assert Scores(None, 0.1).beats(Scores(None, 0.2))
    assert not Scores(0.8, 0.1).beats(Scores(0.8, 0.1))
