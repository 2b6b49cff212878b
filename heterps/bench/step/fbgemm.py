"""A workload's tables in FBGEMM, at its best: 32-bit row numbers, and no bounds check."""

import math
from typing import Any

import torch
from torch import Tensor

from heterps import rules
from heterps.bench.step.replay import Replayer
from heterps.bench.timing import BATCHES, median_us
from heterps.bench.workloads import Workload

_DIM_MULTIPLE = 4
_OUTPUT_TYPES = {torch.float32: "FP32", torch.float16: "FP16", torch.bfloat16: "BF16"}


def version(device: torch.device) -> str | None:
    """That of the installed FBGEMM, if it has kernels for the device."""
    try:
        import fbgemm_gpu
    except (ImportError, OSError):
        return None
    usable = device.type == "cpu" or fbgemm_gpu.__variant__ != "cpu"
    return str(fbgemm_gpu.__version__) if usable else None


def can_run(workload: Workload, device: torch.device) -> bool:
    """On a CPU, it has neither Adam nor unpooled training."""
    return device.type == "cuda" or (workload.pooled and not isinstance(workload.rule, rules.Adam))


def _rule_arguments(ops: Any, workload: Workload, width: int) -> dict[str, Any]:
    rule = workload.rule
    if isinstance(rule, rules.SGD):
        return {"optimizer": ops.OptimType.EXACT_SGD, "learning_rate": rule.lr}
    if isinstance(rule, rules.Adam):
        return {"optimizer": ops.OptimType.ADAM, "learning_rate": rule.lr, "eps": rule.eps}
    scale = math.sqrt(workload.dim / width)  # The padding's zeros count in its mean of squares.
    kind = ops.OptimType.EXACT_ROWWISE_ADAGRAD
    return {"optimizer": kind, "learning_rate": scale * rule.lr, "eps": scale * rule.eps}


class FbgemmTables:
    """Its table-batched embeddings, which update the rows in backward.

    Rows are padded to a multiple of 4, as it demands, and the padding is left in the output. On
    a CPU it gives float32, which is cast.
    """

    name = "FBGEMM"

    def __init__(self, workload: Workload, weights: Tensor, dtype: torch.dtype) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        self.workload, self._dtype, device = workload, dtype, weights.device
        self.width = workload.dim + -workload.dim % _DIM_MULTIPLE
        place = (
            (ops.EmbeddingLocation.DEVICE, ops.ComputeDevice.CUDA)
            if weights.is_cuda
            else (ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)
        )
        tables = [feature % len(workload.rows) for feature in range(len(workload.features))]
        self._module = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, self.width, *place) for rows in workload.rows],
            feature_table_map=tables,
            output_dtype=ops.SparseType[_OUTPUT_TYPES[dtype] if weights.is_cuda else "FP32"],
            pooling_mode=ops.PoolingMode.SUM if workload.pooled else ops.PoolingMode.NONE,
            bounds_check_mode=ops.BoundsCheckMode.NONE,
            stochastic_rounding=False,
            device=device,
            **_rule_arguments(ops, workload, self.width),
        )
        self._vectors = [rows[:, : workload.dim] for rows in self._module.split_embedding_weights()]
        for vectors, given in zip(self._vectors, weights.split(workload.rows), strict=True):
            vectors.copy_(given)
        self._offsets = workload.offsets(device).int()
        self._starts = workload.first_rows(device)[workload.tables_of_keys(device)]
        if weights.is_cuda and workload.pooled and dtype is torch.float32:
            self._choose_forward_kernel(device)

    def _choose_forward_kernel(self, device: torch.device) -> None:
        """Its experimental one is faster on long bags, but gives wrong answers in bfloat16."""
        keys = self.keys(self.workload.draw(torch.Generator(device).manual_seed(0)))

        def forward_us(experimental: bool) -> float:
            self._module.is_experimental = experimental
            replay = Replayer(self.forward, [keys], prepare=lambda: None)
            return median_us(lambda _: replay(keys), BATCHES, device)

        self._module.is_experimental = min(False, True, key=forward_us)

    def keys(self, numbers: Tensor) -> Tensor:
        return (numbers - self._starts).int()

    def batch(self, keys: Tensor) -> Tensor:
        return keys

    def forward(self, batch: Tensor) -> Tensor:
        out: Tensor = self._module(batch, self._offsets)
        return out if out.dtype is self._dtype else out.to(self._dtype)

    def update(self) -> None:
        pass

    def prepare_replay(self) -> None:
        pass

    def read(self, table: int, numbers: Tensor) -> Tensor:
        vectors: Tensor = self._vectors[table][numbers - self.workload.table_rows(table).start]
        return vectors
