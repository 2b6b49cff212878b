"""A chart of the step beside FBGEMM's, with a panel for each output dtype."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from heterps.bench import pictures
from heterps.bench.step.report import StepReport, StepResult

_BAR = 0.38


def _times_us(result: StepResult) -> tuple[float, float | None]:
    """heterps's and FBGEMM's: both replayed, or else both eager."""
    if result.replay_us is None:
        return result.eager_us, result.fbgemm_us
    return result.replay_us, result.fbgemm_replay_us


def _panel(axes: Any, results: Sequence[StepResult], fbgemm: str | None) -> None:
    for at, result in enumerate(results):
        own, other = _times_us(result)
        label = f"{own:,.0f}"
        if other is not None:
            bar = axes.barh(at + _BAR / 2, other, _BAR, color="C7", label=f"FBGEMM {fbgemm}")
            axes.bar_label(bar, [f"{other:,.0f}"], padding=3, fontsize="small")
            label += f" ({other / own:.1f} times as fast)"
        bar = axes.barh(at - _BAR / 2, own, _BAR, color="C0", label="heterps")
        axes.bar_label(bar, [label], padding=3, fontsize="small")
        axes.vlines(result.floor_us, at - _BAR, at + _BAR, color="black", label="memory floor")
    axes.set_yticks(range(len(results)), [result.workload for result in results])
    axes.invert_yaxis()
    axes.margins(x=0.3)
    axes.set(title=f"Output in {results[0].output_dtype}", xlabel="microseconds a step")


def chart(report: StepReport) -> Any:
    dtypes = dict.fromkeys(result.output_dtype for result in report.results)
    figure = pictures.new_figure()
    figure.set_size_inches(max(6 * len(dtypes), 8), 1.8 + 0.6 * len(report.results) / len(dtypes))
    panels = figure.subplots(1, len(dtypes), sharex=True, squeeze=False)[0]
    for axes, dtype in zip(panels, dtypes, strict=True):
        _panel(axes, [each for each in report.results if each.output_dtype == dtype], report.fbgemm)
    marks = {
        label: mark for mark, label in zip(*panels[0].get_legend_handles_labels(), strict=True)
    }
    figure.legend(reversed(marks.values()), reversed(marks), loc="outside lower center", ncols=3)
    how = "eager" if report.results[0].replay_us is None else "replayed from a CUDA graph"
    scale = "" if report.scale == 1 else f", at a scale of {report.scale:g}"
    figure.suptitle(f"Forward, backward and update, {how}, on {report.device}{scale}")
    return figure


def draw(report: StepReport, path: Path) -> None:
    pictures.save(chart(report), path)
