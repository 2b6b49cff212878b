import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import jobs
import pytest
from jobs import forked

_SRUN = """[ "$1" = -n ] && shift 2
export SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST='127.0.0.[1-2]' SLURM_LOCALID=0
export MASTER_PORT=$FREE_PORT
SLURM_PROCID=1 "$@" & SLURM_PROCID=0 "$@" && wait $!"""


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    """A folder of the programs that samples and examples call.

    Python is a fork, torchrun and mpirun are the real ones, and Slurm's nodes are all this machine.
    """
    # Under its whole path, mpirun would put its own folder, and so perhaps a Python, first in PATH.
    mpirun = ["-a", "mpirun", shutil.which("mpirun") or "false"]
    mpirun += jobs.launch_command("mpirun", 1)[1:-3]
    bodies = {
        "python": f'exec {shlex.quote(forked.executable())} "$@"',
        "heterps": 'exec python -m heterps "$@"',
        "torchrun": 'exec python -m torch.distributed.run "$@"',
        "mpirun": f'exec {shlex.join(mpirun)} "$@"',
        "srun": _SRUN,
    }
    folder = tmp_path_factory.mktemp("programs")
    for name, body in bodies.items():
        (folder / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (folder / name).chmod(0o755)
    return folder


@pytest.fixture
def shell(programs, tmp_path, monkeypatch):
    """Runs a script with bash in the test's folder, and gives what it prints."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HETERPS_TOKEN", raising=False)

    def run(script, **environment):
        usual = {
            "PATH": f"{programs}:{os.environ['PATH']}",
            "PYTHON_EXEC": f"{programs}/python",
            "PET_MASTER_PORT": str(jobs.free_port()),
            "PET_LOCAL_ADDR": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        done = subprocess.run(
            ["bash", "-euo", "pipefail", "-c", script],
            env=os.environ | jobs.ENVIRONMENT | usual | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=jobs.PATIENCE,
        )
        assert done.returncode == 0, f"{script}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    return run


@pytest.fixture
def servers(shell):
    """Stops those that `run_shell` has started."""
    yield
    for pid in Path("servers").read_text().split() if Path("servers").exists() else ():
        os.kill(int(pid), signal.SIGTERM)
