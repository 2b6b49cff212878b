"""Requests to the model that scores: checking one, and answering many together."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from heterps.serving.protocol import Array
from heterps.serving.requests import Request, Shapes, reply_bytes, wanted_shapes
from heterps.serving.scorer import Prepared
from heterps.serving.served_model import ServedModel
from heterps.serving.settings import Limits


@dataclass(slots=True)
class Scoring:
    """A request that fits `model`."""

    model: ServedModel
    prepared: Prepared
    version: str
    shapes: Shapes
    """Of the outputs that are wanted."""
    bytes: int
    """Of the reply, or of the largest tensor on the way to it."""

    # Once it has been answered.
    results: dict[str, Array] = field(init=False)
    """They share their memory with the whole batch."""
    error: Exception | None = None


def check_scoring(request: Request, model: ServedModel, limits: Limits) -> Scoring:
    prepared = model.required_scorer().prepare(request.inputs, limits)
    shapes = wanted_shapes(request, prepared.shapes)
    size = reply_bytes(request, shapes, prepared.bytes, limits, model.datatypes)
    model.is_relied_on = True
    return Scoring(model, prepared, request.version, shapes, size)


def outputs_of(
    scoring: Scoring, request: Request, limits: Limits
) -> tuple[dict[str, Array], Shapes]:
    """A size that depends on the data is known only now."""
    outputs = {name: scoring.results[name] for name in scoring.shapes}
    shapes = {name: array.shape for name, array in outputs.items()}
    if shapes != scoring.shapes:
        reply_bytes(request, shapes, 0, limits, scoring.model.datatypes)
    return outputs, shapes


def score(scorings: Sequence[Scoring], finish: Callable[[], None]) -> None:
    """Gives each its `results`, or else its `error`. All are for one model."""
    groups: dict[object, list[Scoring]] = defaultdict(list)
    for scoring in scorings:
        group = scoring.prepared.group
        groups[id(scoring) if group is None else (group,)].append(scoring)
    for members in groups.values():
        _score_together(members, finish)


def _score_together(members: list[Scoring], finish: Callable[[], None]) -> None:
    try:
        try:
            results = members[0].model.required_scorer().score([m.prepared for m in members])
        finally:
            finish()
    except Exception as error:
        if len(members) == 1:
            members[0].error = error
        else:  # No request may fail for another's fault.
            for member in members:
                _score_together([member], finish)
        return
    for member, own in zip(members, results, strict=True):
        member.results = own
