"""Click models: each maps a batch's keys and numbers to one logit for each sample."""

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
) -> ClickModel:
    """Returns a new model whose weights depend on `config.seed` alone. All ranks call it."""
    # Dense layers are made on the CPU, so that a seed gives the same weights on every device.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        model = MODELS[config.model](Plan(schema, config, communicator, budgets))
    return model.to(model.device)
