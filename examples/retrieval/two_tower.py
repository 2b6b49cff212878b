"""A two-tower model, with a sampled softmax over popular negatives and its correction."""

import argparse
import functools
from collections.abc import Iterator

import torch
from experiment import fit, flags, sampled_softmax
from sequences import PADDING, Sequences
from torch import Tensor, nn

import heterps


class TwoTower(nn.Module):
    """The user's tower reads their latest item and a mean of a few. An item's tower is its row."""

    def __init__(self, options: argparse.Namespace, device: torch.device) -> None:
        super().__init__()
        dim, self.length = options.dim, options.length
        table = {"rule": heterps.rules.Adam(options.table_lr), "padding_key": PADDING}
        history = heterps.TableConfig(
            "history", dim, features=["latest", "recent"], pooling="mean", **table
        )
        self.history = heterps.EmbeddingBagCollection([history], seed=options.seed, device=device)
        self.items = heterps.Embedding(dim, name="item", seed=options.seed, device=device, **table)
        self.tower = nn.Sequential(
            nn.LayerNorm(2 * dim),
            nn.Dropout(options.dropout),
            nn.Linear(2 * dim, 4 * dim),
            nn.GELU(),
            nn.Linear(4 * dim, dim),
        ).to(device)

    def forward(self, history: Tensor) -> Tensor:
        """Gives a vector for each row of `history`, which is one user's items."""
        bags = self.history({"latest": history[:, -1], "recent": history[:, -self.length :]})
        return self.tower(bags.values())


def main() -> None:
    parser = flags(
        __doc__, length=10, dropout=0.5, lr=1e-3, table_lr=2e-3, batch_size=1024, negatives=1024
    )
    parser.add_argument(
        "--power", type=float, default=0.75, help="of an item's count, in its chance to be drawn"
    )
    options = parser.parse_args()
    data = Sequences(options.file)

    with heterps.init(device=options.device) as job:
        torch.manual_seed(options.seed + job.rank)  # DDP gives all ranks the weights of rank 0.
        model = TwoTower(options, job.device)
        # A table with `ttl_steps` counts its keys' uses. The item table's counts would include the
        # negatives, so this one is given only the targets. Its vectors are not used.
        counts = heterps.HeterComm(
            [heterps.TableConfig("target", 1, ttl_steps=10**6)], device=job.device
        )
        histories = data.before(data.training, options.length).to(job.device)
        targets = data.items[data.training].to(job.device)

        def losses(wrapped: nn.Module, generator: torch.Generator) -> Iterator[Tensor]:
            order = torch.randperm(len(targets), generator=generator).to(job.device)
            for batch in order.split(options.batch_size):
                own = batch[job.rank :: job.world_size]
                counts.push_sparse(
                    "target", targets[own], torch.zeros(len(own), 1, device=job.device)
                )
                seed = int(torch.randint(2**62, (), generator=generator))
                draw = functools.partial(
                    counts.sample, "target", options.negatives, seed=seed, power=options.power
                )
                each = sampled_softmax(wrapped(histories[own]), targets[own], model.items, draw)
                # Gradients are averaged over the ranks, so this is the mean over the whole batch.
                yield each.sum() * job.world_size / len(batch)

        fit(model, losses, data, options, job)


if __name__ == "__main__":
    main()
