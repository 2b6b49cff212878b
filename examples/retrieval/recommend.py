"""Asks `heterps serve` for a user's ten best items, with either example's model."""

import argparse
import math
from pathlib import Path

from sequences import read

import heterps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="the server's")
    parser.add_argument("file", type=Path, help="the file of sequences that has the user's line")
    parser.add_argument("user", help="the first word of that line")
    options = parser.parse_args()
    seen = read(options.file).get(options.user, ())
    if not len(seen):
        parser.error(f"{options.file} has no items of the user {options.user!r}")

    client = heterps.Client(options.url)
    vector = client.predict({"history": seen[None]})["output"]
    scores, keys = client.top_k("item", vector, 10, exclude=seen[None])
    for key, score in zip(keys[0].tolist(), scores[0].tolist(), strict=True):
        if score > -math.inf:  # Fewer than ten items may be left.
            print(f"{key}\t{score:.4f}")


if __name__ == "__main__":
    main()
