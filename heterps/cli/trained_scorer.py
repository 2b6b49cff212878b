"""Gives `heterps serve` the scorer for a model of `heterps train`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from heterps.errors import CheckpointError
from heterps.serving.protocol import Array, TensorSpec
from heterps.serving.scorer import Bags, Prepared, Scorer
from heterps.serving.settings import Limits

if TYPE_CHECKING:
    from heterps_trainers.scoring import RequestScorer


def trained_scorer(
    extra: Any, dense: dict[str, torch.Tensor], device: torch.device, bags: Bags
) -> Scorer | None:
    """A `ScorerFactory`, which rebuilds the layers from the trainer's record."""
    if not isinstance(extra, dict) or not extra.keys() >= {"trainer", "schema", "config"}:
        return None
    # Imported here, so that a server of other models does not wait for pyarrow to load.
    from heterps_trainers.record import record_of
    from heterps_trainers.scoring import OUTPUT, RequestScorer

    try:
        scorer = RequestScorer(record_of(extra, "it"), dense, device, bags)
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise CheckpointError(
            f"the model of `heterps train` cannot be rebuilt from this checkpoint ({error!r:.300})"
        ) from error
    return _TrainedScorer(scorer, OUTPUT)


class _TrainedScorer:
    def __init__(self, scorer: "RequestScorer", output: str) -> None:
        self._scorer = scorer
        self.inputs: Sequence[TensorSpec] = [TensorSpec(*each) for each in scorer.inputs]
        self.outputs: Sequence[TensorSpec] = [TensorSpec(output, "FP32", (-1,))]

    def prepare(self, inputs: Mapping[str, Array], limits: Limits) -> Prepared:
        request = self._scorer.read(inputs, limits.keys)
        rows = len(request.samples.numbers)
        return Prepared(request, {self.outputs[0].name: (rows,)}, rows * self._scorer.row_bytes, ())

    def score(self, requests: Sequence[Prepared]) -> list[dict[str, Array]]:
        return self._scorer.score([request.data for request in requests])
