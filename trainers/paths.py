"""The type of what `heterps.as_path` returns."""

from pathlib import Path

import heterps

AnyPath = Path | heterps.StorePath
