"""Paddle's text model, plain or gzipped, as `heterps import` takes it."""

import gzip
import shutil
import tempfile
from pathlib import Path

import fuzzing

from heterps.checkpoint.tools.sources import import_files
from heterps.checkpoint.tools.verify import problems_of

ADAM = "0 4.2 120 9 0.031 0.3 0.2 0.81 0.998 7 2"
MODELS = [
    "1001 0 4.2 120 9 0.031 0.8 7 2 0.05 0.012 -0.004\n18446744073709551615 3 0.3 3 0 1e-3 0 7 2\n",
    "-1\t0 0 1 0 0 0 -1 -1\r\n\n0x10 0 0 1 0 0 0 3 1 0.5 0.25",
    f"1 {ADAM} 0.1 -0.4 0.5 0.6 0.729 0.997 0.012 -0.004\n2 {ADAM}\n",
    f"1 {ADAM} -0.4 0.5 0.729 0.997 0.012 -0.004\n",
]
SEEDS = [*map(str.encode, MODELS), gzip.compress(MODELS[0].encode(), mtime=0)]
FIELDS = ["", "0", "-1", "1", "0.5", "4095", "4096", "4097", "1e39", "1e308", "nan", str(2**64)]


def mutate(data, random):
    if random.random() < 0.3:
        return fuzzing.mutate_bytes(data, random)
    fields = data.split(b" ")
    fields[random.randrange(len(fields))] = random.choice(FIELDS).encode()
    return b" ".join(fields)


class Target:
    """Works in a folder of its own. `outcomes` are those that it has seen."""

    def __init__(self, folder):
        self.source, self.out, self.outcomes = Path(folder, "part-0"), Path(folder, "out"), set()

    def check(self, data):
        self.source.write_bytes(data)
        options = {"kind": "paddle", "name": None, "padding_key": None, "force": False}
        try:
            import_files([self.source], self.out, lambda _: None, {"--unset-dim": 2}, **options)
        except ValueError as error:
            message = str(error)
        else:
            problems = problems_of([self.out])
            shutil.rmtree(self.out)
            assert not problems
            return self.outcomes.add("imported")
        assert any(word in message for word in (str(self.source), "--optimizer", "no rows")), (
            message
        )
        assert not self.out.exists()
        self.outcomes.add("refused")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        fuzzing.fuzz(Target(folder).check, SEEDS, mutate)
