"""Writes `record2`. Run it in that folder, with heterps 0.1.0 installed."""

import random
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

random.seed(0)
rows = range(60)
# The first has a bar among its bytes.
users = [uuid.UUID(int=random.getrandbits(128)) for _ in range(5)]
users[0] = uuid.UUID("0d9a75c7-0ddf-4777-9822-ef7c0dfbde77")
pq.write_table(
    pa.table(
        {
            "bought": [n % 3 == 0 for n in rows],
            "user": pa.array([users[n % 5].bytes for n in rows], pa.uuid()),
            "seen": [1_700_000_000 + n // 2 for n in rows],
        }
    ),
    "bytes.parquet",
)
Path("text.tsv").write_text(
    "label:float\tuser:token\thistory:token_seq\tlong:token\tdevice:token\n"
    + "".join(
        f"{n % 2}\tauth0|{n % 7}\t{n % 4} {n % 9}\t{2**53 + n % 3 * 2}.0\t{users[n % 5]}\n"
        for n in rows
    )
)
for log in ("bytes.parquet", "text.tsv"):
    name, heterps = Path(log).stem, [sys.executable, "-m", "heterps"]
    settings = ["--model=lr", "--epochs=3", "--device=cpu"]
    subprocess.run([*heterps, "train", log, *settings, "--out", name], check=True)
    subprocess.run([*heterps, "predict", name, log, "--out", f"{name}.csv"], check=True)
    shutil.rmtree(f"{name}/latest", ignore_errors=True)
    for extra in (*Path(name).glob("metrics.*"), *Path(name).glob("*.lock")):
        extra.unlink()
