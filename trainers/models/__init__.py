"""Click models: each maps a batch's keys and numbers to one logit for each sample."""

from collections.abc import Mapping

import torch

import heterps

from ..budgets import NO_BUDGETS, Budgets
from ..config import TrainConfig
from ..reading.schema import Schema
from .base import ClickModel, Plan
from .deep import DCN, DLRM, SlotDNN
from .factorized import FM, DeepFM, Logistic

MODELS: dict[str, type[ClickModel]] = {
    "lr": Logistic,
    "fm": FM,
    "deepfm": DeepFM,
    "dcn": DCN,
    "dlrm": DLRM,
    "slot-dnn": SlotDNN,
}


def build_model(
    schema: Schema,
    config: TrainConfig,
    communicator: heterps.Communicator,
    budgets: Budgets = NO_BUDGETS,
    storage: heterps.Storage | None = None,
) -> ClickModel:
    """Returns a new model whose weights depend on `config.seed` alone. All ranks call it.

    A program gives a `storage` where a command has `budgets`.
    """
    plan = Plan(schema, config, communicator, budgets, storage or budgets.storage())
    # Dense layers are made on the CPU, so that a seed gives the same weights on every device.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        model = MODELS[config.model](plan)
    model.make_constants(model.device)
    return model.to(model.device)


def build_dense(
    schema: Schema, config: TrainConfig, state: Mapping[str, torch.Tensor], device: torch.device
) -> ClickModel:
    """Returns a model with no tables, whose layers hold a copy of `state`, for `dense_forward`.

    It draws no random number, and allocates nothing before it has seen that `state` fits.
    """
    with torch.device("meta"):
        model = MODELS[config.model](Plan(schema, config)).requires_grad_(False).eval()
    needed = {name: list(weights.shape) for name, weights in model.named_parameters()}
    found = {name: list(weights.shape) for name, weights in state.items()}
    for name in sorted({*needed, *found}):
        if needed.get(name) != found.get(name):
            raise ValueError(
                f"the shape of {name!r:.60} is {found.get(name)} in the dense state, and "
                f"{needed.get(name)} by the trainer's record"
            )
        if not (state[name].is_floating_point() and state[name].isfinite().all()):
            raise ValueError(f"{name!r} in the dense state holds other values than finite floats")
    copies = {name: each.to(device, torch.float32, copy=True) for name, each in state.items()}
    model.load_state_dict(copies, assign=True)
    model.make_constants(device)
    return model
