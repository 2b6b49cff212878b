"""Columns of one length, each in a region of its own."""

from collections.abc import Callable, Iterable

from torch import Tensor

from heterps.backend.runtime import Region
from heterps.backend.structs import COLUMNS
from heterps.table.layout import Column


class Columns:
    def __init__(self, columns: Iterable[Column], new_region: Callable[[], Region]) -> None:
        self._regions = {column: new_region() for column in columns}
        self.row_bytes = sum(column.bytes for column in self._regions)

    def __contains__(self, column: Column) -> bool:
        return column in self._regions

    @property
    def bytes(self) -> int:
        return sum(region.size for region in self._regions.values())

    def address(self, column: Column) -> int:
        return self._regions[column].address

    def addresses(self) -> list[int]:
        """As a Store structure lists them."""
        addresses = {column.name: region.address for column, region in self._regions.items()}
        return [addresses.get(name, 0) for name in COLUMNS]

    def cells(self, column: Column, on_host: bool = False) -> Tensor:
        """[length, width], valid until the next resize."""
        region = self._regions[column]
        view = region.host_view() if on_host else region.view()
        return view.view(column.dtype).view(-1, column.width)

    def resize(self, length: int) -> None:
        """After a MemoryError, the caller returns to the earlier length."""
        for column, region in self._regions.items():
            region.resize(length * column.bytes)

    def copy(self, new_region: Callable[[], Region]) -> "Columns":
        copy = Columns(self._regions, new_region)
        copy._regions = {c: copied(region, new_region) for c, region in self._regions.items()}
        return copy


def copied(region: Region, new_region: Callable[[], Region]) -> Region:
    copy = new_region()
    copy.resize(region.size)
    copy.view().copy_(region.view())
    return copy
