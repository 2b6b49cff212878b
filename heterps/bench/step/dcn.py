"""The dense half of MLPerf's DLRM-DCNv2."""

import torch
from torch import Tensor

from heterps.bench.dlrm import NUMBERS
from heterps_trainers.models.base import layers

_BOTTOM, _TOP = (512, 256), (1024, 1024, 512, 256)
_CROSS_LAYERS, _CROSS_RANK = 3, 512


class DenseHalf(torch.nn.Module):
    """From `[samples, features * dim]`, `[samples, NUMBERS]` and the labels to the mean loss.

    Its weights are float32, and it computes in bfloat16.
    """

    def __init__(self, features: int, dim: int) -> None:
        super().__init__()
        width = (features + 1) * dim
        self.bottom = layers(NUMBERS, *_BOTTOM, dim)
        self.crosses = torch.nn.ModuleList(
            torch.nn.Sequential(
                torch.nn.Linear(width, _CROSS_RANK, bias=False), torch.nn.Linear(_CROSS_RANK, width)
            )
            for _ in range(_CROSS_LAYERS)
        )
        self.top = layers(width, *_TOP).append(torch.nn.Linear(_TOP[-1], 1))

    def forward(self, pooled: Tensor, numbers: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(pooled.device.type, torch.bfloat16):
            crossed = first = torch.cat([self.bottom(numbers), pooled], 1)
            for cross in self.crosses:
                crossed = first * cross(crossed) + crossed
            logits = self.top(crossed).squeeze(1)
        return torch.nn.functional.binary_cross_entropy_with_logits(logits.float(), labels)
