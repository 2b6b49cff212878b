"""Which targets a benchmark has missed. A figure that was not measured misses none."""

from collections.abc import Mapping

Figures = Mapping[str, float | None]


def above(targets: Mapping[str, float], figures: Figures) -> list[str]:
    """For times and sizes."""
    return [name for name, most in targets.items() if (figures[name] or 0) > most]


def below(targets: Mapping[str, float], figures: Figures) -> list[str]:
    """For rates and gains."""
    return [
        name
        for name, least in targets.items()
        if (figure := figures[name]) is not None and figure < least
    ]
