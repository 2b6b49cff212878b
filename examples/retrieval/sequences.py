"""Files of sequences, in which a line is a user and then their items in time order.

As a program, it prints a small such file: `python sequences.py >sequences.txt`.
"""

import gzip
import random
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

import heterps

PADDING = 0


def read(path: Path) -> dict[str, Tensor]:
    """Each user's items as int64 keys. A file that cannot be read ends the program."""
    users: dict[str, Tensor] = {}
    try:
        with (gzip.open if path.suffix == ".gz" else open)(
            path, "rt", encoding="utf-8-sig"
        ) as file:
            for number, line in enumerate(file, 1):
                if not (tokens := line.split()):
                    continue
                if tokens[0] in users:
                    raise ValueError(
                        f"line {number} repeats the user {tokens[0]!r}; "
                        "put all of a user's items on one line"
                    )
                users[tokens[0]] = heterps.hash_keys(tokens[1:])
    except UnicodeError:
        sys.exit(f"{path} is not UTF-8 text; convert it, or if it is gzipped, end its name in .gz")
    except (OSError, EOFError, zlib.error, ValueError) as error:
        sys.exit(f"{path}: {error}")
    return users


class Sequences:
    """All users' items, end to end. A user's last is the test, and the one before the validation.

    Users with fewer than three items are only trained on.

    Attributes:
        items: The key at each place.
        users: The number of the user at each place.
        starts: Each user's first place.
        training, validation, test: The places of the items to predict from those before them.
    """

    def __init__(self, path: Path) -> None:
        histories = list(read(path).values())
        lengths = torch.tensor([len(history) for history in histories])
        if not (lengths >= 3).any():
            sys.exit(
                f"{path}: no user has three items; a line must be a user and then all their items, "
                "separated by spaces or tabs"
            )
        ends = lengths.cumsum(0)
        self.items, self.starts = torch.cat(histories), ends - lengths
        self.users = torch.repeat_interleave(lengths)
        self.test = ends[lengths >= 3] - 1
        self.validation = self.test - 1
        trained = torch.ones(len(self.items), dtype=torch.bool)
        trained[torch.cat([self.starts[lengths > 0], self.validation, self.test])] = False
        self.training = trained.nonzero()[:, 0]
        if not len(self.training):
            sys.exit(f"{path}: nothing is left to train on; some user needs at least four items")

    def before(self, places: Tensor, length: int) -> Tensor:
        """The user's `length` items before each place, padded on the left: `[places, length]`."""
        window = places[:, None] - torch.arange(length, 0, -1)
        own = window >= self.starts[self.users[places], None]
        return self.items[window.clamp(min=0)].where(own, PADDING)


def generate(users: int = 1000, items: int = 300, seed: int = 0) -> Iterator[str]:
    """Lines whose users mostly go on to one of the next three items, and else to a popular one."""
    draw = random.Random(seed)
    for user in range(users):
        walk = [draw.randrange(items)]
        for _ in range(draw.randint(4, 14)):
            popular = int(items * draw.random() ** 3)
            walk.append((walk[-1] + draw.randint(1, 3)) % items if draw.random() < 0.9 else popular)
        yield " ".join([f"user{user}", *(f"item{item}" for item in dict.fromkeys(walk))])


if __name__ == "__main__":
    print(*generate(), sep="\n")
