"""SASRec (Kang and McAuley, 2018) with one table for input and output, and a sampled softmax."""

import argparse
import functools
import math
from collections.abc import Iterator

import torch
from experiment import fit, flags, positive, sampled_softmax
from sequences import PADDING, Sequences
from torch import Tensor, nn

import heterps


class Block(nn.Module):
    """A transformer's layer."""

    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim))
        self.merge = nn.Linear(dim, dim)
        self.feed = nn.Sequential(
            nn.LayerNorm(dim), nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim)
        )
        self.drop = nn.Dropout(dropout)

    def forward(self, states: Tensor, hidden: Tensor) -> Tensor:
        projected = self.project(states).unflatten(2, (3, self.heads, -1))
        queries, keys, values = projected.permute(2, 0, 3, 1, 4).unbind()
        scores = queries @ keys.transpose(2, 3) / math.sqrt(keys.shape[3])
        weights = self.drop(scores.masked_fill(hidden, -math.inf).softmax(3))
        states = states + self.drop(self.merge((weights @ values).transpose(1, 2).flatten(2)))
        return states + self.drop(self.feed(states))


class SASRec(nn.Module):
    def __init__(self, options: argparse.Namespace, device: torch.device) -> None:
        super().__init__()
        dim, self.length = options.dim, options.length
        self.items = heterps.Embedding(
            dim,
            name="item",
            rule=heterps.rules.Adam(options.table_lr),
            init=heterps.Uniform(-0.03, 0.03),
            padding_key=PADDING,
            seed=options.seed,
            device=device,
        )
        self.positions = nn.Embedding(self.length, dim)
        nn.init.normal_(self.positions.weight, std=0.02)
        self.first = nn.Sequential(nn.LayerNorm(dim), nn.Dropout(options.dropout))
        self.blocks = nn.ModuleList(
            Block(dim, options.heads, options.dropout) for _ in range(options.layers)
        )
        self.last = nn.LayerNorm(dim)
        self.to(device)

    def forward(self, history: Tensor, users: Tensor | None = None) -> Tensor:
        """Gives a vector for each row of `history`, which is one user's items.

        In training a row holds several users' items, and `users` says whose each is. The result
        is then a vector for every item.
        """
        if users is None:
            history = history[:, -self.length :]
            return self.forward(history, history != PADDING)[:, -1]
        same = users[:, :, None] == users[:, None, :]
        ages = same.triu(1).sum(2)  # Positions count back from the user's latest item.
        states = self.first(self.items(history) + self.positions(ages))
        hidden = ~same.tril()[:, None]  # An item attends to itself and its user's earlier ones.
        for block in self.blocks:
            states = block(states, hidden)
        return self.last(states)


def main() -> None:
    parser = flags(
        __doc__, length=50, dropout=0.45, lr=5e-4, table_lr=1e-3, batch_size=800, negatives=4096
    )
    parser.add_argument("--layers", type=positive, default=2, help="of the transformer")
    parser.add_argument("--heads", type=positive, default=2, help="of each layer's attention")
    options = parser.parse_args()
    if options.dim % options.heads:
        parser.error("--dim must be a multiple of --heads")
    data = Sequences(options.file)

    with heterps.init(device=options.device) as job:
        torch.manual_seed(options.seed + job.rank)  # DDP gives all ranks the weights of rank 0.
        model = SASRec(options, job.device)

        def losses(wrapped: nn.Module, generator: torch.Generator) -> Iterator[Tensor]:
            # Most histories are short, so they are shuffled, laid end to end and cut into rows.
            # Only an epoch's last row has padding.
            turns = torch.randperm(len(data.starts), generator=generator)
            places = data.training[turns[data.users[data.training]].argsort(stable=True)]
            owners = data.users[places] + 1  # The padding, 0, is nobody's.
            stream = torch.stack([data.items[places - 1], data.items[places], owners])
            stream = nn.functional.pad(stream, (0, -len(places) % options.length), value=PADDING)
            rows = stream.view(3, -1, options.length).to(job.device)
            for batch in rows.split(math.ceil(options.batch_size / options.length), dim=1):
                history, targets, users = batch[:, job.rank :: job.world_size]
                seed = int(torch.randint(2**62, (), generator=generator))
                draw = functools.partial(
                    model.items.comm.sample, "item", options.negatives, seed=seed
                )
                queries, targets = wrapped(history, users).flatten(0, 1), targets.flatten()
                each = sampled_softmax(queries, targets, model.items, draw) * (targets != PADDING)
                # Gradients are averaged over the ranks, so this is the mean over the whole batch.
                yield each.sum() * job.world_size / (batch[1] != PADDING).sum()

        fit(model, losses, data, options, job)


if __name__ == "__main__":
    main()
