"""`metrics.png`: a picture of a run's loss, AUC, calibration and table growth."""

import io
from contextlib import suppress
from typing import Any

from .metrics_file import events, replace_file
from .paths import AnyPath
from .progress import Progress

PICTURE = "metrics.png"

_SOFTWARE = "heterps train"


def draw(folder: AnyPath, progress: Progress) -> bool:
    """Returns False if matplotlib is not installed."""
    try:
        from matplotlib.figure import Figure  # Without pyplot, it needs no screen.
    except ImportError:
        return False
    lines, best = list(events(progress)), progress.best
    figure = Figure(figsize=(10, 7), layout="constrained")
    (loss, auc), (calibration, growth) = figure.subplots(2, 2)

    def curve(axes: Any, field: str, event: str | None, **style: Any) -> None:
        chosen = [
            line for line in lines if event in (None, line["event"]) and line.get(field) is not None
        ]
        if chosen:
            axes.plot([line["step"] for line in chosen], [line[field] for line in chosen], **style)

    curve(loss, "train_logloss", "step", color="C0", alpha=0.35, label="training, recent steps")
    curve(loss, "train_logloss", "epoch", color="C0", marker="o", label="training, whole epoch")
    curve(loss, "valid_logloss", "epoch", color="C1", marker="o", label="validation")
    curve(auc, "valid_auc", "epoch", color="C1", marker="o")
    curve(growth, "keys", None, color="C2", marker=".")
    for axes, title in (
        (loss, "Log loss"),
        (auc, "Validation AUC"),
        (growth, "Rows in the tables"),
    ):
        axes.axvline(
            best.end.steps, color="grey", linestyle=":", label=f"best epoch ({best.number})"
        )
        axes.set(title=title, xlabel="step", xlim=(0, 1.03 * lines[-1]["step"]))
    loss.legend()
    growth.set_ylim(bottom=0)
    growth.yaxis.set_major_formatter("{x:,.0f}")

    calibration.set(title="Calibration of the best epoch, by tenths of the validation rows")
    calibration.set(xlabel="predicted probability", ylabel="share that clicked")
    if best.valid is None:
        for axes in (auc, calibration):
            axes.text(0.5, 0.5, "no validation rows", ha="center", transform=axes.transAxes)
    else:
        predicted, observed = zip(*best.valid.calibration, strict=True)
        limits = [0, max(*predicted, *observed)]
        calibration.plot(limits, limits, color="grey", linestyle=":")
        calibration.plot(predicted, observed, color="C1", marker="o")

    figure.savefig(picture := io.BytesIO(), format="png", metadata={"Software": _SOFTWARE})
    replace_file(folder / PICTURE, picture.getvalue(), _is_own_picture)
    return True


def _is_own_picture(path: AnyPath) -> bool:
    from PIL import Image

    with suppress(OSError), Image.open(io.BytesIO(path.read_bytes())) as image:
        return bool(image.info.get("Software") == _SOFTWARE)
    return False
