"""What srun tells a task, and which processes only inherited those variables."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

# A task that has joined its job sets this, for the processes that it starts.
_JOINED = "HETERPS_SLURM_TASK"
# They are below those that Linux gives to anyone who asks.
_PORTS = range(20_000, 32_000)


class Task(NamedTuple):
    """One of several tasks of a step."""

    job: int
    step: int
    rank: int
    size: int
    local_rank: int

    @property
    def step_name(self) -> str:
        return f"{self.job}.{self.step}"

    @property
    def port(self) -> int:
        """It differs between the steps of a job, and between the first steps of nearby jobs."""
        return _PORTS[(101 * self.job + self.step) % len(_PORTS)]

    def mark_joined(self) -> Callable[[], object]:
        """Until the result is called, the processes that this one starts are no tasks."""
        os.environ[_JOINED] = f"{self.step_name} {os.getpid()}"
        return lambda: os.environ.pop(_JOINED, None)


def _number(name: str) -> int:
    if not (text := os.environ.get(f"SLURM_{name}", "")).isdecimal():
        raise ValueError(
            f"$SLURM_{name} is {text!r}; pass on all of srun's variables, or unset "
            "$SLURM_STEP_NUM_TASKS to run alone"
        )
    return int(text)


def _is_typed_at_a_prompt() -> bool:
    """The shell of `srun --pty bash` gives each command a process group, and a script does not.

    A step that is started from that shell inherits the variable, but has no terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.getpgrp() == os.getsid(0):
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def _is_in_a_batch_script() -> bool:
    """One that was submitted from within a step has that step's variables. Its daemon tells."""
    with contextlib.suppress(OSError, KeyError):
        status = Path("/proc", os.environ["SLURM_TASK_PID"], "stat").read_bytes()
        parent = status.rpartition(b")")[2].split()[1].decode()
        title = Path("/proc", parent, "cmdline").read_bytes()
        return re.match(rb"slurmstepd: \[\d+\.batch", title) is not None
    return False


def current_task() -> Task | None:
    """None unless this process is one of several tasks. A batch script has SLURM_NTASKS too."""
    if os.environ.get("SLURM_STEP_NUM_TASKS", "1") == "1":
        return None
    if _is_typed_at_a_prompt() or _is_in_a_batch_script():
        return None
    task = Task(*map(_number, ("JOB_ID", "STEP_ID", "PROCID", "STEP_NUM_TASKS", "LOCALID")))
    step_name, _, process = os.environ.get(_JOINED, "").partition(" ")
    return None if step_name == task.step_name and process != str(os.getpid()) else task


def first_host() -> str:
    """That of task 0. Of the list `gpu[03-05,9],b1` it is gpu03."""
    if os.environ.get("SLURM_STEP_NUM_NODES") == "1":
        return "127.0.0.1"
    hosts = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ.get("SLURM_STEP_NODELIST", ""))
    if not hosts:
        raise ValueError("$SLURM_STEP_NODELIST is not set; set $MASTER_ADDR to task 0's host")
    return hosts.partition(",")[0]
