from collections.abc import Callable
from types import ModuleType

from torch import Tensor

class Layout:
    """Where the fields of a C++ structure lie."""

    size: int
    def __init__(
        self, name: str, size: int, fields: list[tuple[str, int, int, int, bool, Layout | None]], /
    ) -> None:
        """A field is its name, offset, item size, array length or 0, whether it is a float, and
        its own layout if it is a structure."""

    def pack(self, values: object, /) -> bytes:
        """From a dict with exactly its fields, or an object with those attributes.

        None gives zeros, a tensor its address, and a float in an integer field its float32 bits.
        """

class KernelLauncher:
    def __init__(
        self, launch: int, current: int, push: int, pop: int, context: int, block: int, /
    ) -> None:
        """The first four are addresses of the CUDA driver's functions."""

class Kernel:
    @staticmethod
    def on_cpu(
        name: str, dim: int, element: str, rule: str, layout_of: Callable[[str], Layout], /
    ) -> Kernel: ...
    @staticmethod
    def on_gpu(
        layout: Layout, launcher: KernelLauncher, function: int, early_blocks: int, /
    ) -> Kernel: ...
    def launch(self, queue: int, blocks: int, arguments: object, /) -> int:
        """`queue` is a GPU's stream, or a CPU's number of threads. Returns a CUresult."""

class Program:
    def add(self, kernel: Kernel, blocks: int, arguments: object, /) -> None:
        """A value with a `parameter` and an `offset` is filled in by each run."""

    def run(self, queue: int, parameters: list[object], /) -> int:
        """Returns a CUresult, or -1 if an operation has stopped it."""

class ColumnSorter:
    def __init__(self, torch: ModuleType, /) -> None: ...
    def sort(
        self, columns: list[object], /
    ) -> (
        tuple[
            int,
            list[Tensor],
            list[int],
            tuple[int | None, ...],
            list[Tensor],
            list[Tensor | None] | None,
        ]
        | None
    ):
        """From each feature's input: the samples, the flat keys, their counts, the length of each
        feature's bags or None if it has lengths, those lengths, and the weights if there are any.

        None unless all is valid, on one device, and int64, int32 or float32.
        """

class Worker:
    """A thread that runs a CPU's kernels in order, without the interpreter's lock."""

    def add(self, kernel: Kernel, arguments: object, /) -> None: ...
    def signal(self, eventfd: int, /) -> None: ...

# These write the FNV-1a of `count` texts to the address `keys`. They stop at the first that is no
# text or has no UTF-8, and return its position, or else -1.

def hash_list(texts: list[object], count: int, keys: int, /) -> int: ...
def hash_objects(pointers: int, count: int, keys: int, /) -> int: ...
def hash_padded_bytes(texts: int, count: int, width: int, keys: int, /) -> int: ...
def hash_padded_code_points(texts: int, count: int, width: int, keys: int, /) -> int: ...
def hash_spans(data: int, offsets: int, count: int, keys: int, /) -> None:
    """`offsets` is the address of `count` + 1 int64, which ascend."""
