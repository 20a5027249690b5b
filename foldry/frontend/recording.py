"""The state of one run of a function over tracers."""

import zlib
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

from foldry import sizes
from foldry.compiler import graph, ir
from foldry.compiler.ir import Node
from foldry.errors import UnsupportedError, unsupported
from foldry.runtime.arrays import is_tensor, spec_of
from foldry.runtime.program import Failure, Input
from foldry.sizes import Size

MAX_NODES = 100_000
_SMALLEST_HIDDEN_SIZE = 2


class Retrace(BaseException):
    """Abandons a run that needs what it was not told. No `except Exception` can swallow it."""


class ChangedArrayError(UnsupportedError):
    """No other way of tracing may be tried after this, since it would miss the old values."""


class Recording:
    def __init__(self, *, hides_sizes: bool = False, has_stand_ins: bool = False) -> None:
        self.hides_sizes = hides_sizes
        # Whether the likes of numpy.zeros and float give tracers, whether the function names any
        # of them, and whether it was refused for something that they might mend.
        self.has_stand_ins = has_stand_ins
        self.names_stand_ins = self.needs_stand_ins = False
        self.inputs: list[Input] = []
        self.captured: list[Any] = []
        self.operations = 0
        # Why the run was abandoned. Kept here, since NumPy's C code may drop an exception.
        self.needed_inputs: set[int] = set()
        self.needs_sizes = False
        self._captures: dict[int, tuple[Node, ...]] = {}  # by the array's id, like the next
        self._fingerprints: dict[int, int | None] = {}

    @property
    def abandoned(self) -> bool:
        return self.needs_sizes or bool(self.needed_inputs)

    @property
    def may_gain_by_stand_ins(self) -> bool:
        return self.names_stand_ins and self.needs_stand_ins and not self.has_stand_ins

    def array(self, name: str, example: Any) -> tuple[Node, ...]:
        """Add an input for an array, or for a Spec."""
        self.inputs.append(Input(name, spec_of(example)))
        return graph.array_input(len(self.inputs) - 1, self.inputs[-1].spec)

    def number(self, name: str, example: Any) -> Node:
        """Add an input that is passed by value."""
        self.inputs.append(Input(name, spec_of(np.asarray(example)), by_value=True))
        return graph.scalar_input(len(self.inputs) - 1, self.inputs[-1].spec.dtype)

    def capture(self, array: Any, *, may_change: bool = True) -> tuple[Node, ...]:
        """The input for an array from the function's surroundings, which every call reads anew."""
        if id(array) in self._captures:
            self.check_unchanged(array)
        else:
            self._captures[id(array)] = self.array(f"captured array {len(self.captured)}", array)
            self.captured.append(array)
            if may_change:
                self._fingerprints[id(array)] = _fingerprint(array)
        return self._captures[id(array)]

    def check_unchanged(self, array: Any) -> None:
        """Kernels run after the function has ended, and would see only the array's last values."""
        before = self._fingerprints.get(id(array))
        if before is not None and before != _fingerprint(array):
            what = "changing a NumPy array or a tensor after a traced operation has read it"
            raise ChangedArrayError(*unsupported(what, "give the operation a copy").args)

    def demand_value(self, nodes: tuple[Node, ...], what: str, advice: str) -> NoReturn:
        """Start again with the numbers that `nodes` are computed from, if that is all it takes."""
        if ACTIVE.get() is not self:
            raise escaped()
        below = ir.walk(nodes)
        numbers = {node.attr for node in below if node.op == "scalar"}
        if not numbers or any(node.op == "input" for node in below):
            raise unsupported(what, advice)
        self.needed_inputs |= numbers
        raise Retrace

    def reveal(self, size: Size) -> None:
        """Call before user code sees `size`."""
        if self.hides_sizes and not isinstance(size, int):
            self.needs_sizes = True
            raise Retrace

    def distrust_hidden_sizes(self) -> None:
        """Let the run go on, but have it done again with the real sizes."""
        self.needs_sizes |= self.hides_sizes

    def require(self, x: Node, margin: Size, failure: Failure) -> Node:
        """`graph.require`, left out where the margin cannot be negative."""
        least = margin
        if self.hides_sizes:
            least = sizes.evaluate(margin, _HiddenSizes(), sizes.maximum)
        if is_natural(least):
            return x
        self.reveal(margin)
        return graph.require(x, margin, failure)


class _HiddenSizes(dict[str, Size]):
    """Each hidden size, as the least that it can be plus an unknown excess."""

    def __missing__(self, name: str) -> Size:
        return sizes.symbol(name) + _SMALLEST_HIDDEN_SIZE


def is_natural(size: Size) -> bool:
    """Whether the size is certain not to be negative."""
    return sizes.maximum(size, 0) == size


def _fingerprint(array: Any) -> int | None:
    """A number that changes when the array does; None for one that cannot, or cannot be asked."""
    if is_tensor(array):
        return None if array.is_inference() else int(array._version)
    if not isinstance(array, np.ndarray) or (isinstance(array, np.memmap) and array.mode == "r"):
        return None
    checksum = 0
    for chunk in np.nditer(array, ["external_loop", "buffered", "zerosize_ok"]):
        checksum = zlib.crc32(np.asarray(chunk).tobytes(), checksum)
    return checksum


ACTIVE: ContextVar[Recording | None] = ContextVar("recording", default=None)


def current() -> Recording:
    recording = ACTIVE.get()
    if recording is None:
        raise escaped()
    return recording


def is_tracing() -> bool:
    """Whether the caller is running inside a function that is being traced."""
    return ACTIVE.get() is not None


def escaped() -> UnsupportedError:
    return unsupported(
        "using a traced array outside the call that traced it", "return it from the function"
    )


def too_large() -> UnsupportedError:
    return unsupported(
        f"graphs of more than {MAX_NODES:,} operations",
        "move Python loops out of the function, or write them as array operations",
    )
