"""Makes the tensors that a forward is recorded on, and keeps anything else from using them."""

from typing import Any, NoReturn

from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from heterps.errors import StateError


class LeftOverError(StateError):
    """A fake tensor has outlived its recording."""


def refuse_left_over() -> NoReturn:
    raise LeftOverError(
        "a tensor with no data is left from a save with example=, where forward put it in a cache "
        "or a global; clear that, and run the model once in eval() before you save"
    )


class Fakes(FakeTensorMode):
    """All that is computed from a fake tensor is fake too, gradients included. So a model that
    found one in a cache would go on training, and learn nothing. Once `is_over`, it raises.
    """

    def __init__(self, shape_env: ShapeEnv) -> None:
        super().__init__(shape_env=shape_env, allow_non_fake_inputs=True)
        self._allow_unsafe_data_ptr_access = False  # A custom kernel would be given address 0.
        self.is_over = False

    def __torch_dispatch__(self, *arguments: Any, **named: Any) -> Any:
        if self.is_over:
            refuse_left_over()
        return super().__torch_dispatch__(*arguments, **named)
