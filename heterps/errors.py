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


class ServerError(Error):
    """A server has refused a call, or has not answered. `status` is HTTP's, or else None."""

    def __init__(self, status: int | None, message: str) -> None:
        super().__init__(status, message)
        self.status = status

    def __str__(self) -> str:
        return str(self.args[1])


class RequestError(ServerError, ValueError):
    """A server has found fault with a call's arguments."""


class StateError(Error):
    """A call does not fit the present state of its object."""
