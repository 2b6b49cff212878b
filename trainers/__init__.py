"""The click-through-rate trainer behind `heterps train`, built on the public names of heterps.

Files become samples (`reading`) by what their `columns` mean, samples become batches on a device
(`feeding`), and a model (`models`) learns from those (`loop`, `learner`, `replay`). `run` joins
these, and shows its progress (`display`). `predict` applies a saved model to new files, and
`predictions` writes them. A `trained` model scores columns in memory, and `scoring` does so for a
server.

Each rank holds a part of the samples, and the ranks read the files together (`lockstep`), and
make the `input_checks`. One process is a job of one rank.

A run starts anew or from a checkpoint, as `resume_policy` decides after a `row_check`. Its
`checkpoint_manager` saves the `learner` with a `record` of the run into a `folder`, beside the
`schema_copy`, the `metrics_file` and a `plot` of that. Training goes on beside the `pending_save`.
The `signal_handler` stops a run between two steps. `publishing` writes deltas for servers. `erase`
takes ids out of a folder, and `inspection` finds them there. `layout` knows a checkpoint's files,
and `temporary` makes those that do not last.

With `budgets`, a run first makes a `disk_reservation`, and at the end reports its `tiers`.

Only `key_of`, `load` and `TrainedModel` are public.
"""

from typing import TYPE_CHECKING

from .reading.encode import key_of

__all__ = ["TrainedModel", "key_of", "load"]

if TYPE_CHECKING:
    from .trained import TrainedModel, load
else:

    def __getattr__(name):
        """Every command imports this package, and most should not wait for pyarrow to load."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import trained

        return getattr(trained, name)
