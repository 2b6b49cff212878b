"""What torch.distributed.checkpoint finds when it is given a model, and not a heterps.Stateful."""

import traceback
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from heterps.errors import StateError


class Stamp(Tensor):
    """A table's first tensor in a state. It keeps the state out of `dcp.save` and `dcp.load`.

    Those load in place, into the shapes that they are given. A table's tensors are copies, of as
    many rows as it has now, so the load would fail or would leave the table as it was. Copies and
    pickles of a Stamp are plain tensors.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __create_write_items__(self, *_: object) -> NoReturn:
        raise StateError(
            "torch.distributed.checkpoint cannot load a state_dict() that has heterps tables, "
            "since their shapes change; save and load {'model': heterps.Stateful(model, optimizer)}"
            ". To read a folder that holds such a state_dict(), convert it with dcp_to_torch_save"
        )

    __create_chunk_list__ = __create_write_items__

    def _refuse_write(self, *_: object, **__: object) -> NoReturn:
        raise StateError(
            "a state_dict() holds copies of a table's tensors, so writing to them would not change "
            "it; use load_state_dict, and average only the dense submodules"
        )

    add_ = copy_ = lerp_ = mul_ = _refuse_write

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


class StateNames:
    """`get_model_state_dict` follows each name in a state as a path of attributes."""

    def __getattr__(self, name: str) -> Self:
        if name == "_fqn_modifiers":
            raise AttributeError(name)
        return self


def refuse_if_torch_lost(table: str) -> None:
    """For a table that a load has no rows for. Without `strict`, that would pass unnoticed."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    if "torch.distributed.checkpoint.state_dict" in modules:
        raise StateError(
            f"set_model_state_dict brought no rows for table {table!r}: it neither broadcasts "
            "tables nor renames them for DDP and torch.compile. Give every rank the whole state "
            "and the model without its wrapper, or use heterps.Stateful"
        )
