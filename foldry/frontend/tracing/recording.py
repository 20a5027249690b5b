"""The state of one run of a function over tracers."""

import weakref
import zlib
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

import numpy as np

from foldry.abi.program import Failure, Input
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op, graph
from foldry.core import sizes
from foldry.core.errors import UnsupportedError, unsupported, users_line
from foldry.core.sizes import Size, is_natural
from foldry.frontend.tracing.layouts import Order, order_of
from foldry.runtime.arrays import is_lazy, is_tensor, spec_of

MAX_NODES = 100_000
_SMALLEST_HIDDEN_SIZE = 2


class Retrace(BaseException):
    """Abandons work that needs what it was not told. No `except Exception` can swallow it."""


class Handover(NamedTuple):
    """An operation that NumPy does faster than a kernel, or more exactly, if `excess` is over 0."""

    cause: str
    place: str
    excess: Size


class Recording:
    """A context manager, within which operations on tracers add to this."""

    def __init__(self, *, hides_sizes: bool = False, is_exact: bool = False) -> None:
        """If it `is_exact`, Python's numbers must behave as Python's, and not as a kernel's."""
        self.hides_sizes, self.is_exact = hides_sizes, is_exact
        self.inputs: list[Input] = []
        self.captured: list[Any] = []
        self.numbers: dict[int, Any] = {}  # the values of the inputs that are passed by value
        self.orders: dict[int, Order] = {}  # and the layouts of the others
        self.tracers: list[weakref.ref[Any]] = []
        self.handovers: list[Handover] = []
        self.rehearsals: list[Callable[[Sequence[Any]], Any]] = []  # of arithmetic that may raise
        self.checks: set[Node] = set()  # each is true where NumPy would raise
        self.asked_orders: set[str] = set()  # as by `copy()`, or `order="F"`
        self.callee = ""  # the function without a traced form that is being given a tracer
        # Why work was abandoned. Kept here, since NumPy's C code may drop an exception.
        self.needed_inputs: set[int] = set()
        self.needs_values: UnsupportedError | None = None  # to raise if they cannot be had
        self.needs_sizes = False
        self.needs_constructors = False  # the likes of numpy.zeros must give tracers
        self._captures: dict[int, tuple[Node, ...]] = {}  # by the array's id, like the next
        self._watches: dict[int, Callable[[], bool]] = {}

    def __enter__(self) -> "Recording":
        self._token = ACTIVE.set(self)
        return self

    def __exit__(self, *exception: Any) -> None:
        ACTIVE.reset(self._token)
        # Kernels run after the function has ended, and would see only an array's last values.
        if any(map(self._is_changed, self.captured)):
            raise self._refuse_change()

    def hand_over(self, cause: str, excess: Size = 1) -> None:
        if not isinstance(excess, int) or excess > 0:
            self.handovers.append(Handover(cause, users_line(), excess))

    def array(self, name: str, example: Any) -> tuple[Node, ...]:
        """Add an input for an array, or for a Spec."""
        self.inputs.append(Input(name, spec_of(example)))
        self.orders[len(self.inputs) - 1] = order_of(example)
        return graph.array_input(len(self.inputs) - 1, self.inputs[-1].spec)

    def number(self, name: str, example: Any) -> Node:
        """Add an input that is passed by value."""
        self.inputs.append(Input(name, spec_of(np.asarray(example)), by_value=True))
        self.numbers[len(self.inputs) - 1] = example
        return graph.scalar_input(len(self.inputs) - 1, self.inputs[-1].spec.dtype)

    def capture(self, array: Any, *, may_change: bool = True) -> tuple[Node, ...]:
        """The input for an array from the function's surroundings, which every call reads anew."""
        if self._is_changed(array):
            raise self._refuse_change()
        if id(array) not in self._captures:
            self._captures[id(array)] = self.array(f"captured array {len(self.captured)}", array)
            self.captured.append(array)
            if may_change and (watch := _watch(array)):
                self._watches[id(array)] = watch
        return self._captures[id(array)]

    def _is_changed(self, array: Any) -> bool:
        return id(array) in self._watches and self._watches[id(array)]()

    def _refuse_change(self) -> UnsupportedError:
        self.needs_constructors = True  # numpy.zeros may have made it
        what = "changing a NumPy array or a tensor after a traced operation has read it"
        return unsupported(what, "give the operation a copy")

    def demand_value(self, nodes: tuple[Node, ...], what: str, advice: str) -> NoReturn:
        """Try again with the numbers that `nodes` are computed from, if that is all it takes."""
        if ACTIVE.get() is not self:
            raise escaped()
        below = ir.walk(nodes)
        if any(node.op is Op.INPUT for node in below):
            raise unsupported(what, advice)
        self.needed_inputs |= {node.number for node in below if node.op is Op.SCALAR}
        self.needs_values = unsupported(what, advice)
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


def _watch(array: Any) -> Callable[[], bool] | None:
    """A test of whether the array has changed since now; None for one that need not be watched."""
    if is_lazy(array) or (isinstance(array, np.memmap) and array.mode == "r"):
        return None
    if is_tensor(array) and not array.is_inference():
        version = array._version
        return lambda: bool(array._version != version)
    if is_tensor(array) or (hasattr(array, "__cuda_array_interface__") and hasattr(array, "copy")):
        # Compared where it lies, since a checksum would bring all of it over from a GPU.
        old = array.clone() if is_tensor(array) else array.copy()
        return lambda: bool(((array != old) & ((array == array) | (old == old))).any())
    if not hasattr(array, "__array__"):  # a Spec, or something that is refused later
        return None
    checksum = _checksum(array)
    return lambda: _checksum(array) != checksum


def _checksum(array: Any) -> int:
    checksum = 0
    for chunk in np.nditer(np.asarray(array), ["external_loop", "buffered", "zerosize_ok"]):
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
