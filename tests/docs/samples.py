"""Runs a sample as its page has it, but for SUBSTITUTIONS, and checks what it says it prints.

Python says so in a comment after `print(...)`, and the shell in one that starts with "Prints:".
A block whose first line is a file's name, as in `# train.py`, is written there for the shell.
"""

import contextlib
import io
import re
from pathlib import Path

import jobs

LEFT_TO_CI = re.compile(r"^((?:make|pip) .*?) *(?:#.*)?$", re.M)
SCRIPT = re.compile(r"# (\w+\.(?:py|toml))\n")

SUBSTITUTIONS = {
    # A server runs as if in another terminal, and on free ports.
    r"^(.*heterps serve .*?) *(#.*)?$": r"in_background \1 --port 0",
    r"--grpc-port 8001": "--grpc-port 0",
    r"(http://)?localhost:8000": "$(cat url)",
    r'"http://127.0.0.1:8000"': 'Path("url").read_text().strip()',
    # A job has two ranks: on one node, or one on each of two nodes that are both this machine.
    r"^torchrun --nnodes 2 --nproc-per-node 8": "srun torchrun --nnodes 2 --nproc-per-node 1",
    r"--nproc-per-node 8": "--nproc-per-node 2",
    r"first-node": "127.0.0.1",
    r":29400": ":$FREE_PORT",
    # The examples train for a moment.
    r"retrieval/(sasrec|two_tower)\.py": r"\g<0> --epochs 1 --negatives 8 --dim 8",
    r"seed in 0 1 2": "seed in 0",
    # Benchmarks are tiny.
    r"bench step": r"\g<0> --scale 0.0001",
    r"bench scaling": r"\g<0> --rank-batch-size 8 --steps 8 --model sparse --compression none",
    r"bench routing": r"\g<0> --scale 0.001 --ranks 2",
    r"bench project": r"\g<0> --ranks 16",
    r"bench allreduce": r"\g<0> --largest 1024",
}

_IN_BACKGROUND = """in_background() {
  "$@" >server.txt 2>&1 &
  echo $! >>servers
  until grep -qs 'Serving version' server.txt; do
    kill -0 $! || { cat server.txt; exit 1; }
    sleep 0.05
  done
  grep -o 'http://[0-9.:]*' server.txt >url
  rm server.txt
}
"""


def substituted(text):
    for pattern, replacement in SUBSTITUTIONS.items():
        text = re.sub(pattern, replacement, text, flags=re.M)
    return text


def run_python(text):
    """Gives the names that it made."""
    names, printed = {"Path": Path}, io.StringIO()
    with contextlib.redirect_stdout(printed):
        exec(substituted(text), names)
    assert printed.getvalue().splitlines() == re.findall(r"^ *print\(.*\)  # (.*)$", text, re.M)
    return names


def run_shell(shell, text):
    environment = {"SLURM_JOB_ID": "7"}
    if "heterps bench" in text:  # Their own tests have sizes that suit a GPU.
        environment["CUDA_VISIBLE_DEVICES"] = ""
    script = _IN_BACKGROUND + substituted(LEFT_TO_CI.sub("", text))
    printed = shell(script, FREE_PORT=str(jobs.free_port()), **environment)
    stated = re.findall(r"# Prints: (.*)$", text, re.M)
    assert re.search(
        ".*".join(rf"(?<!\w){re.escape(figure)}(?!\w)" for figure in stated), printed, re.S
    ), printed
