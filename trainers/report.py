"""The result of a training run."""

import json
from dataclasses import asdict, dataclass, field

from .reading.errors import quote
from .tiers import Tier


@dataclass(frozen=True)
class Report:
    """The figures that `heterps train` prints. One that does not apply is None, never NaN.

    Attributes:
        model: The model's name.
        device: Where it trained; on several ranks, rank 0's.
        ranks: The number of processes. Every count and score is over all of them.
        seed: The run's seed.
        synthetic: Whether the data was generated.
        format: That of the first training file.
        label: The label's column.
        features: Each feature's kind, by name.
        unused: The columns that the model leaves out.
        rows: Rows in the training files.
        positives: Those of them whose label is 1.
        held_out_rows: Those of them that were used for validation instead of training.
        keys: Rows in the embedding tables.
        batch_size: Samples in a step, over all ranks.
        epochs: Epochs that ran.
        best_epoch: The epoch that the scores come from.
        samples_per_s: Samples trained on in a second, with their reading; without the files'
            prescan, validation and saving.
        best_possible_auc: For synthetic data, the test AUC of the true click probabilities.
        test_unknown_ids: Each column's share of the test rows' ids that have no row in the model.
        tiers: With budgets, the "device", the "host" and the "disk" at the end of the run.
        table_bytes: This rank's tables' memory. It depends on how they grew, so it is not printed.
    """

    model: str
    device: str
    ranks: int
    seed: int
    synthetic: bool
    format: str
    label: str
    features: dict[str, str]
    unused: list[str]
    rows: int
    positives: int
    held_out_rows: int
    keys: int
    batch_size: int
    epochs: int
    best_epoch: int
    samples_per_s: float
    valid_auc: float | None
    valid_logloss: float | None
    test_auc: float | None
    test_logloss: float | None
    best_possible_auc: float | None = None
    test_unknown_ids: dict[str, float | None] | None = None
    tiers: dict[str, Tier] | None = None
    table_bytes: int = field(default=0, compare=False)

    def to_json(self) -> str:
        """Returns one JSON object, on one line."""
        printed = {name: value for name, value in asdict(self).items() if name != "table_bytes"}
        return json.dumps(printed, allow_nan=False)

    def to_text(self) -> str:
        """Returns a few lines for a person to read."""
        source = " (synthetic data)" if self.synthetic else ""
        hardware = describe_hardware(self.device, self.ranks)
        lines = {
            "rows": f"{self.rows:,}, of which {self.positives:,} are positive{source}",
            "model": f"{self.model} with {self.keys:,} keys",
            "speed": f"{self.samples_per_s:,.0f} samples/s on {hardware}",
            "best epoch": f"{self.best_epoch} of {self.epochs}",
        }
        if self.valid_logloss is not None:
            lines["validation"] = describe_scores(self.valid_auc, self.valid_logloss)
        if self.test_logloss is not None:
            lines["test"] = describe_scores(self.test_auc, self.test_logloss)
        if self.test_unknown_ids:
            lines["unknown ids"] = describe_unknown(self.test_unknown_ids)
        if self.best_possible_auc is not None:
            lines["best possible"] = f"AUC {self.best_possible_auc:.4f}"
        lines |= {f"{name} tier": str(tier) for name, tier in (self.tiers or {}).items()}
        return "\n".join(f"{name:<15}{value}" for name, value in lines.items())


def describe_hardware(device: str, ranks: int) -> str:
    """Returns where a run trains, given rank 0's device."""
    return device if ranks == 1 else f"{ranks} ranks ({device.partition(':')[0]})"


def describe_unknown(shares: dict[str, float | None]) -> str:
    """Returns each column's share of unknown ids in words."""
    return ", ".join(
        f"{quote(name)} {'has no ids' if share is None else f'{share:.1%}'}"
        for name, share in shares.items()
    )


def describe_scores(auc: float | None, logloss: float) -> str:
    """Returns the two scores in words."""
    ranking = "no AUC (all labels are the same)" if auc is None else f"AUC {auc:.4f}"
    return f"{ranking}, log loss {logloss:.4f}"
