"""A compiled graph, ready to call."""

import copy
import inspect
import operator
import os
import tempfile
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from foldry import trees
from foldry.runtime import arrays
from foldry.runtime.arrays import DeviceArray
from foldry.runtime.dispatch import Dispatcher, Memo, Prepared, sort_leaves
from foldry.runtime.plan import Plan, Variants, make_plan
from foldry.runtime.program import Input, Program
from foldry.trees import Branch, Outline


class CompiledKernel(Variants, Protocol):
    """One fused group, with the variants compiled so far."""

    @property
    def schedule(self) -> Any:
        """That of the variant planned last."""

    @property
    def source(self) -> str:
        """The code of all its passes and variants."""

    def explain(self) -> str: ...


class Device(Protocol):
    """Where a module runs."""

    @property
    def name(self) -> str: ...

    def launcher(self, program: Program, plan: Plan, examples: Sequence[Any]) -> Callable[..., Any]:
        """A function from arrays like the examples to the one result, or to a list of them.

        The examples are the inputs, followed by the outputs if the caller gives those.
        """


class Module(Dispatcher):
    """Call it as the traced function, with `out=` if you like. Any layout of the inputs will do."""

    def __init__(
        self,
        program: Program,
        kernels: Sequence[CompiledKernel],
        device: Device,
        captured: Sequence[Any] = (),
    ) -> None:
        super().__init__()
        self.program, self.kernels, self.device = program, tuple(kernels), device
        self.captured = tuple(captured)
        self.__signature__ = _SIGNATURE
        self._launchers = Memo[Callable[..., Any]]()

    @property
    def target(self) -> str:
        return self.device.name

    def explain(self) -> str:
        """What fused, what did not and why, and how each kernel is scheduled."""
        interface, count = self.program.interface, len(self.kernels)
        inputs = ", ".join(f"{name}: {spec}" for name, spec, _ in interface.inputs)
        outputs = ", ".join(map(str, self.program.outputs))
        lines = [f"{interface.name}({inputs}) -> {outputs}"]
        lines.append(f"{count} kernel{'s' * (count != 1)} for {self.target}")
        lines += [f"kernel {n}: {kernel.explain()}" for n, kernel in enumerate(self.kernels)]
        return "\n".join(lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file that `foldry.load` runs with no compiler, for any sizes and strides."""
        from foldry.runtime import saving  # it imports this module

        saving.save(self, path)

    def __repr__(self) -> str:
        return f"<foldry.Module {self.program.interface.name} for {self.target}>"

    def __reduce__(self) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            self.save(path := Path(folder, "module"))
            return _unpickle, (path.read_bytes(),)

    def __copy__(self) -> "Module":
        return Module(self.program, self.kernels, self.device, self.captured)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Module":
        return Module(self.program, self.kernels, self.device, copy.deepcopy(self.captured, memo))

    def plan(self, examples: Sequence[Any]) -> Plan:
        """For adopted inputs, followed by the outputs if the caller gives those."""
        layouts, count = list(map(arrays.layout_of, examples)), len(self.program.interface.inputs)
        return make_plan(self.program, self.kernels, layouts[:count], layouts[count:])

    def bind(self, inputs: Sequence[Any], captured: Sequence[Any]) -> Callable[..., Any]:
        """A function from adopted arrays like `inputs` to the traced function's result."""
        launch = self._with_captured(list(map(arrays.adopt, inputs)), captured)
        outline, as_tensor = self.program.interface.results, arrays.as_tensor
        as_tensors = any(arrays.is_tensor(x) and x.is_cpu for x in inputs)
        if outline is None:
            return (lambda *inputs: as_tensor(launch(*inputs))) if as_tensors else launch
        single = len(self.program.outputs) == 1

        def call(*inputs: Any) -> Any:
            results = [launch(*inputs)] if single else launch(*inputs)
            return trees.unflatten(
                outline, map(as_tensor, results) if as_tensors else iter(results)
            )

        return call

    def _with_captured(self, examples: list[Any], captured: Sequence[Any]) -> Callable[..., Any]:
        first = list(map(arrays.adopt, captured))
        launch = self._launcher(examples + first)
        expected = list(map(arrays.signature, first))

        def call(*inputs: Any) -> Any:
            now = list(map(arrays.adopt, captured))
            if list(map(arrays.signature, now)) == expected:
                return launch(*inputs, *now)
            return self._launcher([*inputs, *now])(*inputs, *now)  # one was reshaped in place

        return call if captured else launch

    def _launcher(self, examples: list[Any]) -> Callable[..., Any]:
        key = tuple(map(arrays.signature, examples))
        if (launch := self._launchers.get(key)) is None:
            launch = self.device.launcher(self.program, self.plan(examples), examples)
            self._launchers.put(key, launch)
        return launch

    def _forget(self) -> None:
        super()._forget()
        self._launchers = Memo[Callable[..., Any]]()

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._has_out(kwargs):
            return super()._dispatch(args, kwargs)
        out = kwargs["out"]
        given, _ = trees.flatten(out, arrays.is_leaf)
        if any(map(arrays.is_number, given)):
            raise TypeError("out must hold arrays, not numbers")
        if out is not None and len(given) != (count := len(self.program.outputs)):
            raise TypeError(f"out must hold {count} array{'s' * (count != 1)}, not {len(given)}")
        outputs = list(map(arrays.adopt, given))
        if all(type(x) is np.ndarray for x in given) and all(map(operator.is_, given, outputs)):
            return super()._dispatch(args, kwargs)
        others = {name: x for name, x in kwargs.items() if name != "out"}
        leaves, outline = trees.flatten((args, others), arrays.is_leaf)
        inputs = self._checked([leaves[number] for number in self._sort(outline, leaves)[0]])
        self._write(list(map(arrays.adopt, inputs)), given, outputs)
        return out

    def _has_out(self, names: Container[str]) -> bool:
        return "out" in names and "out" not in _keywords(self.program.interface.arguments).keys

    def _write(self, inputs: Sequence[Any], given: Sequence[Any], outputs: Sequence[Any]) -> None:
        inputs = [*inputs, *map(arrays.adopt, self.captured)]
        if not self.program.flags and _can_write_directly(given, outputs, inputs):
            self._launcher([*inputs, *outputs])(*inputs, *outputs)
        else:
            results = self._launcher(inputs)(*inputs)
            arrays.copy_into(given, [results] if len(given) == 1 else results, casting="equiv")

    def _prepare(self, outline: Outline, leaves: list[Any], adopted: list[Any]) -> Prepared:
        numbers, fixed = self._sort(outline, leaves)
        specs = self.program.interface.inputs
        count = len(specs) - len(self.captured)
        given = [leaves[number] for number in numbers[:count]]
        inputs = self._checked(given)
        if len(numbers) > count:
            keywords = _keywords(outline)
            out = keywords.children[keywords.keys.index("out")]

            is_plain = not (self.captured or self.program.flags) and all(
                map(operator.is_, given, inputs)
            )
            launches: list[Callable[..., Any]] = []  # the layouts are the same in every call

            def write(*both: Any) -> Any:
                outputs = both[count:]
                if is_plain and _can_write_directly(outputs, outputs, both[:count]):
                    if not launches:
                        launches.append(self._launcher(list(both)))
                    launches[0](*both)
                else:
                    self._write(list(map(_converted, both[:count], specs)), outputs, outputs)
                return outputs[0] if out is None else trees.unflatten(out, iter(outputs))

            return Prepared(write, numbers, fixed)
        call = self.bind(inputs, self.captured)
        if all(map(operator.is_, given, inputs)):
            return Prepared(call, numbers, fixed)
        return Prepared(lambda *given: call(*map(_converted, given, specs)), numbers, fixed)

    def _sort(self, outline: Outline, leaves: list[Any]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """As `sort_leaves`, with the arrays of `out` after the inputs."""
        interface, given = self.program.interface, _keywords(outline)
        expected = interface.arguments
        if self._has_out(given.keys):
            assert isinstance(expected, Branch)
            _, names, values = _keywords(expected)
            keywords = Branch(
                dict, (*names, "out"), (*values, given.children[given.keys.index("out")])
            )
            expected = expected._replace(children=(expected.children[0], keywords))
        if (sorted_leaves := sort_leaves(expected, outline, leaves)) is None:
            labels = (_Name(x.name) for x in interface.inputs)
            args, kwargs = trees.unflatten(interface.arguments, labels)
            shown = ", ".join([*map(repr, args), *(f"{key}={x!r}" for key, x in kwargs.items())])
            raise TypeError(
                f"this module must be called as it was traced: {interface.name}({shown})"
            )
        return sorted_leaves

    def _checked(self, inputs: list[Any]) -> list[Any]:
        for x, (name, _, by_value) in zip(inputs, self.program.interface.inputs, strict=False):
            if by_value != arrays.is_number(x):
                wanted = "a number" if by_value else "an array"
                raise TypeError(f"{name} must be {wanted}, not {type(x).__name__}")
        return list(map(_converted, inputs, self.program.interface.inputs))


_SIGNATURE = inspect.signature(lambda *args, out=None, **kwargs: None)


def _unpickle(saved: bytes) -> Module:
    from foldry.runtime import saving

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "module")).write_bytes(saved)
        return saving.load(path)


class _Name(str):
    __repr__ = str.__str__


def _keywords(arguments: Outline) -> Branch:
    assert isinstance(arguments, Branch) and isinstance(arguments.children[1], Branch)
    return arguments.children[1]


def _converted(x: Any, expected: Input) -> Any:
    """A Python number takes the type that was traced, as it would beside an array of that type."""
    if type(x) not in (int, float):
        return x
    dtype = expected.spec.dtype
    if dtype == np.dtype(type(x)) and arrays.fits_a_word(x):
        return x
    return dtype.type(x) if np.result_type(x, dtype) == dtype else x


def _can_write_directly(
    given: Sequence[Any], outputs: Sequence[Any], inputs: Sequence[Any]
) -> bool:
    """Kernels read and write some elements twice, so an output may overlap nothing."""
    others = list(inputs)
    for original, output in zip(given, outputs, strict=True):
        if not arrays.is_writable_in_place(original, output):
            return False
        for other in others:
            if _may_overlap(output, other):
                return False
        others.append(output)
    return True


def _may_overlap(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if type(a) is np.ndarray:
        return np.may_share_memory(a, b)
    (a_low, a_high), (b_low, b_high) = _span(a), _span(b)
    return a_low < b_high and b_low < a_high


def _span(x: DeviceArray) -> tuple[int, int]:
    shape, strides, dtype, _ = x.layout
    moves = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    low, high = (sum(extreme(move, 0) for move in moves) for extreme in (min, max))
    return x.address + low, x.address + high + dtype.itemsize
