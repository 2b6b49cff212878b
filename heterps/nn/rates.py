"""Keeps each table's rule in step with its parameter group, which schedulers write."""

from collections.abc import Sequence
from typing import Any

from heterps.nn.stand_in import StandIn

Group = dict[str, Any]
_Rates = tuple[float, Any]


def _rates(groups: list[Group]) -> list[_Rates]:
    return [(float(group["lr"]), group["betas"]) for group in groups]


class TableGroups:
    """The parameter groups of one HeterComm's tables. The first holds the stand-in."""

    def __init__(self, stand_in: StandIn) -> None:
        self._comm = comm = stand_in.ledger.comm
        self.groups: list[Group] = [
            {
                "params": [stand_in] if number == 0 else [],
                "name": name,
                "lr": comm._rule(name).lr,
                # OneCycleLR wants betas in every group. A rule with none ignores them.
                "betas": tuple(getattr(comm._rule(name), "betas", (0.9, 0.999))),
            }
            for number, name in enumerate(comm._shards)
        ]
        self._seen: Sequence[_Rates | None] = _rates(self.groups)
        self._rule_changes = comm._rule_changes

    def forget(self) -> None:
        """Makes the groups' values count as changed."""
        self._seen = [None] * len(self.groups)

    def synchronize(self) -> None:
        """A changed group sets its table's rule; any other group follows its table's."""
        comm, now = self._comm, _rates(self.groups)
        if now == self._seen and self._rule_changes == comm._rule_changes:
            return
        if comm._backend.runtime.capturing():  # The graph would restore these rates in each replay.
            return
        changed = {}
        for group, (lr, betas), seen in zip(self.groups, now, self._seen, strict=True):
            rule = comm._rule(group["name"])
            if seen is not None and lr == seen[0]:
                lr = rule.lr
                if lr != seen[0]:
                    group["lr"] = lr
            changed[group["name"]] = rule._scheduled(lr, betas)
        comm._set_rules(changed)
        self._seen, self._rule_changes = _rates(self.groups), comm._rule_changes
