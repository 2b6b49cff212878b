"""Reads the text model of Paddle's GPU parameter server, as Ctr tables. A line is

key unseen_days delta_score show click embed_w <its state> slot dim [<embedx state> <embedx>]
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from heterps.backend.structs import MAX_DIM
from heterps.checkpoint.manifest import SavedTable
from heterps.checkpoint.reader import Columns
from heterps.checkpoint.tools.formatting import counted
from heterps.checkpoint.tools.importing import Block, Note
from heterps.checkpoint.tools.lines import Lines, read_lines
from heterps.paths import AnyPath
from heterps.table import rules

Floats = NDArray[np.float64]

_OPTIMIZERS = ("adagrad", "adam", "shared_adam")
_UNSEEN_DAYS, _DELTA_SCORE, _SHOW, _CLICK, _EMBED_W, _STATE = range(1, 7)
# What Paddle writes as the slot and the dim of a row that it has made and not used.
_UNSET = -1


def _state_length(optimizer: str, dim: Any) -> Any:
    return {"adagrad": 1, "adam": 2 * dim + 2, "shared_adam": 4}[optimizer]


def _head_length(optimizer: str) -> int:
    """The fields up to the slot and the dim, which end a line with no embedx."""
    return _STATE + int(_state_length(optimizer, 1)) + 2


def _fits(optimizer: str, lines: Lines, numbers: Floats) -> NDArray[np.bool_]:
    head = _head_length(optimizer)
    p1, p2, slot, dim = (numbers.take(lines.starts + head - i, mode="clip") for i in (4, 3, 2, 1))
    sized = (dim % 1 == 0) & (dim >= 1) & (dim <= MAX_DIM)
    short = (lines.lengths == head) & (sized | (dim == _UNSET))
    long = sized & (lines.lengths == head + _state_length(optimizer, dim * sized) + dim)
    fits = (short | long) & (slot % 1 == 0) & (np.abs(slot) < 2**31)
    if optimizer != "adagrad":  # This tells its short lines from AdaGrad's long ones of dim 2.
        fits &= (p1 >= 0) & (p1 < 1) & (p2 >= 0) & (p2 < 1)
    return np.asarray(fits)


def _mismatch(lines: Lines, line: int, optimizers: Sequence[str]) -> ValueError:
    def lengths(name: str) -> str:
        short, fixed = _head_length(name), _state_length(name, 0)
        return f"{short} or {short + fixed} + {'3 * ' * (name == 'adam')}dim for {name}"

    return ValueError(
        f"{lines.locations(line)}: its {counted(int(lines.lengths[line]), 'field')} cannot be a "
        f"row of Paddle's text model, which has {', '.join(map(lengths, optimizers))}, with a "
        "whole slot and dim after embed_w's state; correct or remove the line, or check --optimizer"
    )


def _infer_optimizer(files: Sequence[AnyPath]) -> str:
    """The one that fits most lines, so that a bad line is blamed even if it comes first."""
    votes = Counter[str]()
    for lines in (lines for path in files for lines in read_lines(path)):
        lines.keys()
        numbers = lines.numbers()
        fitting = {name: _fits(name, lines, numbers) for name in _OPTIMIZERS}
        if not (known := np.any(list(fitting.values()), axis=0)).all():
            raise _mismatch(lines, int(known.argmin()), _OPTIMIZERS)
        votes.update({name: int(fits.sum()) for name, fits in fitting.items()})
        (best, most), (_, fewer) = votes.most_common(2)
        if most > fewer:
            return best
    tied = [name for name in _OPTIMIZERS if votes[name] == max(votes.values(), default=0)]
    if not votes:
        return tied[0]
    raise ValueError(f"the lines fit {' and '.join(tied)} alike; say which with --optimizer")


def _rule(optimizer: str, settings: Sequence[str]) -> rules.Ctr:
    known = [field.name for field in dataclasses.fields(rules.Ctr) if field.name != "optimizer"]
    fields: dict[str, Any] = {}
    for setting in settings:
        name, _, text = setting.partition("=")
        if name not in known:
            raise ValueError(f"--set {setting!r} names no setting; choose from {', '.join(known)}")
        try:
            fields[name] = tuple(map(float, text.split(","))) if "," in text else float(text)
        except ValueError:
            raise ValueError(f"--set {setting!r} must be like lr=0.01 or bounds=-5,5") from None
    return rules.Ctr(optimizer=optimizer, **fields)


def _merged_names(merges: Sequence[str]) -> dict[int, str]:
    names: dict[int, str] = {}
    for merge in merges:
        name, _, text = merge.rpartition("=")
        try:
            slots = list(map(int, text.split(",")))
        except ValueError:
            slots = []
        if not name or not slots:
            raise ValueError(f"--merge {merge!r} must be a name and its slots, like item=3,4,9")
        for slot in slots:
            if names.setdefault(slot, name) != name:
                raise ValueError(f"--merge puts slot {slot} in two tables; choose one")
    return names


def _columns(rule: rules.Ctr, dim: int, cells: Floats, has_embedx: NDArray[np.bool_]) -> Columns:
    """`cells` has a long line's fields for each row, with zeros for an embedx that is not there."""
    head = _head_length(rule.optimizer)
    of_w, of_x = cells[:, _STATE : head - 2], cells[:, head:-dim]
    columns = {"vector": [cells[:, [_EMBED_W]], cells[:, -dim:]]}
    if rule.optimizer != "adagrad":
        of_x[~has_embedx, -2:] = rule.embedx_betas or rule.betas
        # Paddle negates gradients and adds its steps, so its first moments have the other sign.
        size = dim if rule.optimizer == "adam" else 1
        of_w[:, :1], of_x[:, :size] = 0 - of_w[:, :1], 0 - of_x[:, :size]
    if rule.optimizer == "adam":
        columns["element_state"] = [of_w[:, :1], of_x[:, :dim], of_w[:, 1:2], of_x[:, dim:-2]]
        of_w, of_x = of_w[:, -2:], of_x[:, -2:]
    statistics = cells[:, [_DELTA_SCORE, _UNSEEN_DAYS]]
    columns["row_state"] = [statistics, has_embedx[:, None].astype(np.float64), of_w, of_x]
    floats = {name: torch.from_numpy(np.hstack(pieces)).float() for name, pieces in columns.items()}
    return floats | {"clicks": torch.from_numpy(cells[:, _SHOW : _CLICK + 1].copy())}


def _groups(slots: NDArray[np.int64], dims: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """The lines of each slot and dim."""
    order = np.lexsort((dims, slots))
    return np.split(order, 1 + np.flatnonzero(np.diff(slots[order]) | np.diff(dims[order])))


def read_paddle(
    files: Sequence[AnyPath],
    note: Note,
    *,
    name: str | None = None,
    optimizer: str | None = None,
    settings: Sequence[str] = (),
    merges: Sequence[str] = (),
    skipped_slots: Sequence[int] = (),
    unset_dim: int | None = None,
) -> Iterator[Block]:
    """`name` is the table of all slots that `merges` leaves; else each has its own."""
    folders = sorted({path.parent for path in files}, key=str)
    if len({folder.name for folder in folders if folder.name.isdigit()}) > 1:
        raise ValueError(
            f"{folders[0]} and {folders[-1]} are different tables of Paddle's; give the folder of "
            "one sparse table"
        )
    names, rule = _merged_names(merges), _rule(optimizer or _infer_optimizer(files), settings)
    head, description = _head_length(rule.optimizer), rules.describe(rule)
    slot_rows = Counter[int]()
    for lines in (lines for path in files for lines in read_lines(path)):
        keys, numbers = lines.keys(), lines.numbers()
        if not (fits := _fits(rule.optimizer, lines, numbers)).all():
            raise _mismatch(lines, int(fits.argmin()), [rule.optimizer])
        slots, dims = (numbers[lines.starts + head - i].astype(np.int64) for i in (2, 1))
        for group in _groups(slots, dims):
            slot, dim, locations = int(slots[group[0]]), int(dims[group[0]]), lines.locations[group]
            slot_rows[slot] += len(group)
            if slot in skipped_slots:
                continue
            if dim == _UNSET:
                if unset_dim is None:
                    raise ValueError(
                        f"{locations(0)}: its dim is -1, as in a row that Paddle never trained; "
                        f"give such rows one with --unset-dim, or use --skip-slot {slot}"
                    )
                dim = unset_dim
            fields = np.arange(head + _state_length(rule.optimizer, dim) + dim)
            cells = numbers.take(lines.starts[group, None] + fields, mode="clip")
            has_embedx = lines.lengths[group] > head
            cells[~has_embedx, head:] = 0
            columns = {
                "keys": torch.from_numpy(keys[group]),
                **_columns(rule, dim, cells, has_embedx),
            }
            table_name = names.get(slot, f"slot_{slot}" if name is None else name)
            yield Block(SavedTable(table_name, dim, "float32", [], description), columns, locations)
    for slot in dict.fromkeys(skipped_slots):
        note(f"left out {counted(slot_rows[slot], 'row')} of slot {slot}")
    for slot in sorted(names.keys() - slot_rows.keys()):
        note(f"slot {slot}, which --merge names, has no rows")
    if slot_rows and not any(setting.startswith("lr=") for setting in settings):
        note(f"the files do not give a rate, so a load will set {rule.lr}; --set lr=... changes it")
