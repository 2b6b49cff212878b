"""Trains a small click model, shrinks its rows to int8, and writes it to model.onnx.

python examples/onnx/export.py && python examples/onnx/score.py
"""

import torch
from torch import Tensor

import heterps

FIRST_USER = 7 * 10**18  # Ids are raw 64-bit numbers.


class ClickModel(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        options = {"rule": heterps.rules.Adagrad(lr=0.2), "init": heterps.Normal(std=0.1)}
        user = heterps.TableConfig("user", 16, **options)
        item = heterps.TableConfig(
            "item", 16, features=["item", "history"], pooling="mean", **options
        )
        self.bags = heterps.EmbeddingBagCollection([user, item], device="cpu")

    def forward(self, user: Tensor, item: Tensor, history: Tensor, lengths: Tensor) -> Tensor:
        out = self.bags({"user": user, "item": item, "history": (history, lengths)})
        return ((out["user"] + out["history"]) * out["item"]).sum(1).sigmoid()


def draw(samples: int) -> tuple[tuple[Tensor, ...], Tensor]:
    """Even users click on even items and odd users on odd ones, as their histories show."""
    user, item = FIRST_USER + torch.randint(100, (samples,)), torch.randint(50, (samples,))
    lengths = torch.randint(4, (samples,))
    parities = (user % 2).repeat_interleave(lengths)
    history = 2 * torch.randint_like(parities, 25) + parities
    return (user, item, history, lengths), (user % 2 == item % 2).float()


torch.manual_seed(0)
model = ClickModel()
optimizer = heterps.Optimizer(model)
for _ in range(100):
    inputs, clicks = draw(256)
    torch.nn.functional.binary_cross_entropy(model(*inputs), clicks).backward()
    optimizer.step()
    optimizer.zero_grad()

samples, keys = {0: "samples"}, {0: "keys"}
torch.onnx.export(
    heterps.for_inference(model, dtype=torch.int8),
    draw(8)[0],
    "model.onnx",
    dynamic_shapes=(samples, samples, keys, samples),
    output_names=["probability"],
    verbose=False,
)
