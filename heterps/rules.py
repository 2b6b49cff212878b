"""The sparse optimizers that a table can have."""

from heterps.table.rules import *  # noqa: F403
from heterps.table.rules import __all__ as __all__
