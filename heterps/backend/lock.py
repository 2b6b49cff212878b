"""The locks of csrc/lock. `_lock.pyi` describes them."""

from heterps.backend._lock import Guard, Interruptible, Lock, is_waiting

__all__ = ["Guard", "Interruptible", "Lock", "is_waiting"]
