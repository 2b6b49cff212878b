"""What the fuzz targets in this folder share.

A target has `check(data)`, which raises unless the bytes are taken or clearly refused, and some
good inputs as seeds. The tests give it a few `mutants` of those. For a search that is guided by
coverage, install atheris, and run `python tests/fuzz/TARGET.py -max_total_time=600`. It takes
libFuzzer's options, and keeps what it finds under build/fuzz. Give it a `*-crash-*` file from there
to see that failure again.
"""

import gc
import sys
import types
from pathlib import Path
from random import Random


def mutate_bytes(data, random):
    """Drops, repeats or replaces a short run."""
    start = random.randrange(len(data) + 1)
    end, other = start + random.choice((0, 1, 1, 2, 8)), random.randrange(len(data) + 1)
    runs = b"", data[other : other + random.randrange(1, 9)], random.randbytes(end - start)
    return data[:start] + random.choice(runs) + data[end:]


def mutants(seeds, count, mutate=mutate_bytes):
    """The same ones in every run."""
    random = Random(0)
    for _ in range(count):
        data = random.choice(seeds)
        for _ in range(random.choice((1, 1, 2, 3))):
            data = mutate(data, random)
        yield data


def fuzz(check, seeds, mutate=None):
    """Follows the Python of heterps. `mutate(data, random)` takes turns with libFuzzer's own."""
    import atheris

    for instance in gc.get_objects():
        if type(instance) is types.FunctionType and str(instance.__module__).startswith("heterps"):
            atheris.instrument_func(instance)

    def mutator(data, most, seed):
        if mutate and seed % 2:
            return mutate(data, Random(seed))[:most]
        return atheris.Mutate(data, most)

    corpus = Path(__file__).resolve().parents[2] / "build" / "fuzz" / Path(sys.argv[0]).stem
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed{number}").write_bytes(seed)
    options = [
        "-timeout=20",
        "-max_len=8192",
        "-print_final_stats=1",
        f"-artifact_prefix={corpus}-",
        *sys.argv[1:],
    ]
    if not any(Path(argument).is_file() for argument in sys.argv[1:]):
        options.append(str(corpus))
    atheris.Setup([sys.argv[0], *options], check, custom_mutator=mutator)
    atheris.Fuzz()
