"""The errors that heterps raises, apart from ValueError and TypeError for a bad argument."""


class Error(Exception):
    """The base of heterps's own errors."""


class BackendError(Error):
    """A device, a driver or a compiler is missing, or has failed."""


class BatchError(Error, ValueError):
    """A batch's lengths are negative or do not add up. On a GPU, a later call raises it."""


class CapacityError(Error, MemoryError):
    """A table could not grow. It keeps its rows, and can still be read and saved."""


class CheckpointError(Error, ValueError):
    """A checkpoint is missing or damaged, or does not fit the model."""


class PeerError(Error):
    """Another rank is dead, late or out of step, or could not take part in a call."""


class StateError(Error):
    """A call does not fit the present state of its object."""
