"""What the modules that were built with `share=` have in common."""

import dataclasses
import weakref
from collections.abc import Collection, Sequence

from heterps.comm.heter_comm import HeterComm
from heterps.engine.accumulator import GradientAccumulator
from heterps.engine.front import Followers, engine_of, followers_of, joined_engine
from heterps.engine.table_set import TableSet
from heterps.nn.proxy import ProxyParameter
from heterps.nn.replay_check import ReplayCheck


class SharedTables:
    """A HeterComm, the gradients of its tables, and the parameters that stand for those.

    Tables have one parameter if the same modules look them up. So whatever is done to one module's
    parameters reaches exactly its tables, as it would with tied weights.

    Attributes:
        followers: They hear of a new engine, and of a set of tables that has been split.
        optimizers: They hear of any change in the parameters.
        last_optimizer: What stands for the optimizer that made the latest step.
        replay_checks: Of the modules whose lookups a graph holds, in a job of several nodes.
    """

    def __init__(self, comm: HeterComm, sets: Sequence[TableSet] = ()) -> None:
        self.comm, self.accumulator = comm, GradientAccumulator(engine_of(comm))
        self.followers, self.optimizers = Followers(), Followers()
        self.last_optimizer: object = None
        self.replay_checks: list[ReplayCheck] = []
        self._proxies = weakref.WeakValueDictionary[TableSet, ProxyParameter]()
        for table_set in sets:
            self.accumulator.add_set(table_set)
        followers_of(comm).add(self._follow_engine)

    def _follow_engine(self) -> None:
        self.accumulator.move_to(engine_of(self.comm))
        self.replay_checks.clear()
        for proxy in self.proxies():
            proxy.follow_tables()
        self.followers.notify()

    def join(self) -> None:
        """Comes before a call that all ranks make."""
        joined_engine(self.comm)

    def divide(self, names: Collection[str]) -> None:
        """Makes a new module's tables into whole sets."""
        wanted, new = set(names), dict.fromkeys(names)
        for table_set in list(self.accumulator.sets):
            common = [name for name in table_set.names if name in wanted]
            for name in common:
                del new[name]
            if 0 < len(common) < len(table_set.names):
                table_set.names = [name for name in table_set.names if name not in wanted]
                self.accumulator.add_set(dataclasses.replace(table_set, names=common), table_set)
                self.followers.notify()
        if new:
            self.accumulator.add_set(TableSet(list(new)))
        self.optimizers.notify()

    def proxy_for(self, table_set: TableSet) -> ProxyParameter:
        if (proxy := self._proxies.get(table_set)) is None:
            proxy = self._proxies[table_set] = ProxyParameter.of(self, table_set)
        return proxy

    def proxies(self, names: Collection[str] | None = None) -> list[ProxyParameter]:
        """Those of some tables, or else of all."""
        sets = self.accumulator.sets
        return [self.proxy_for(s) for s in sets if names is None or s.names[0] in names]

    def __reduce__(self) -> tuple[object, ...]:
        return SharedTables, (self.comm, list(self.accumulator.sets))
