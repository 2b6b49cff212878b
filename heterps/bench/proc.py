"""What Linux says of memory."""

import re
from pathlib import Path


def kilobytes(file: str, name: str) -> int:
    """A field of a file under /proc, or 0 where the kernel leaves it out."""
    found = re.search(rf"^{name}:\s+(\d+)", Path("/proc", file).read_text(), re.M)
    return int(found[1]) if found else 0
