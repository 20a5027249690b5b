"""A compiled graph, ready to call."""

import copy
import inspect
import io
import operator
import os
from collections.abc import Callable, Container, Sequence
from typing import Any, Protocol

import numpy as np

from foldry.abi.program import Input, Program
from foldry.core import trees
from foldry.core.trees import Branch, Structure
from foldry.runtime import arrays
from foldry.runtime.dispatch import Dispatcher, Memo, Prepared, sort_leaves
from foldry.runtime.plan import Plan, Variants, make_plan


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
        self.passed_inputs = program.interface.passed(len(captured))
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
        from foldry.runtime.saved import saving  # it imports this module

        saving.save(self, path)

    def __repr__(self) -> str:
        return f"<foldry.Module {self.program.interface.name} for {self.target}>"

    def __reduce__(self) -> Any:
        from foldry.runtime.saved import saving

        return _unpickle, (b"".join(saving.encode(self)),)

    def __copy__(self) -> "Module":
        return Module(self.program, self.kernels, self.device, self.captured)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Module":
        return Module(self.program, self.kernels, self.device, copy.deepcopy(self.captured, memo))

    def inputs_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """What a call gives the kernels: checked, adopted, and in the order of the trace."""
        leaves, structure = trees.flatten((args, kwargs), arrays.is_leaf)
        numbers, _ = self._sort(structure, leaves)
        return list(map(arrays.adopt, self._checked([leaves[number] for number in numbers])))

    def plan(self, examples: Sequence[Any]) -> Plan:
        """For adopted inputs, followed by the outputs if the caller gives those."""
        layouts, count = list(map(arrays.layout_of, examples)), len(self.program.interface.inputs)
        return make_plan(self.program, self.kernels, layouts[:count], layouts[count:])

    def bind(self, inputs: Sequence[Any], captured: Sequence[Any]) -> Callable[..., Any]:
        """A function from adopted arrays like `inputs` to the traced function's result."""
        launch = self._with_captured(list(map(arrays.adopt, inputs)), captured)
        structure, as_tensor = self.program.interface.results, arrays.as_tensor
        as_tensors = any(arrays.is_tensor(x) and x.is_cpu for x in inputs)
        if structure is None:
            dtype = self.program.outputs[0].dtype
            return arrays.returning_tensor(launch, dtype) if as_tensors else launch
        single = len(self.program.outputs) == 1

        def call(*inputs: Any) -> Any:
            results = [launch(*inputs)] if single else launch(*inputs)
            return trees.unflatten(
                structure, map(as_tensor, results) if as_tensors else iter(results)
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

    def _launcher(self, examples: Sequence[Any]) -> Callable[..., Any]:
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
        # A prepared call sees only what was adopted, which is not enough to write to these.
        self._writer(None)(*self.inputs_of(args, kwargs), *outputs, given=given)
        for x in given:
            arrays.note_change(x)
        return out

    def _has_out(self, names: Container[str]) -> bool:
        return "out" in names and "out" not in _keywords(self.program.interface.arguments).keys

    def _writer(self, out: Structure) -> Callable[..., Any]:
        """A function of adopted inputs and then outputs, whose layouts are the same in each call.

        It fills the outputs, or the arrays `given` that they were adopted from, and returns the
        former in the shape of `out`.
        """
        count, captured = len(self.passed_inputs), self.captured
        may_raise = bool(self.program.flags)  # and an error must leave the outputs as they were
        known: Callable[..., Any] | None = None

        def write(*both: Any, given: Sequence[Any] = ()) -> Any:
            nonlocal known
            inputs, outputs = both[:count], both[count:]
            if captured:
                inputs += tuple(map(arrays.adopt, captured))
                both = inputs + outputs
            if may_raise or not arrays.can_write_directly(given or outputs, outputs, inputs):
                results = self._launcher(inputs)(*inputs)
                results = [results] if len(outputs) == 1 else results
                arrays.copy_into(given or outputs, results, casting="equiv")
            else:
                if (launch := known) is None or captured:  # those may be reshaped in place
                    launch = known = self._launcher(both)
                launch(*both)
            return outputs[0] if out is None else trees.unflatten(out, iter(outputs))

        return write

    def _prepare(self, structure: Structure, leaves: list[Any], adopted: list[Any]) -> Prepared:
        numbers, fixed = self._sort(structure, leaves)
        expected, count = self.passed_inputs, len(self.passed_inputs)
        given = [leaves[number] for number in numbers]
        inputs = self._checked(given)
        if len(given) > count:
            call = self._writer(_keyword(structure, "out"))
        else:
            call = self.bind(inputs, self.captured)
        if all(map(operator.is_, given, inputs)):
            return Prepared(call, numbers, fixed)
        return Prepared(
            lambda *given: call(*map(_converted, given, expected), *given[count:]), numbers, fixed
        )

    def _sort(
        self, structure: Structure, leaves: list[Any]
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """As `sort_leaves`, with the arrays of `out` after the inputs."""
        interface = self.program.interface
        expected = interface.arguments
        if self._has_out(_keywords(structure).keys):
            assert isinstance(expected, Branch)
            _, names, values = _keywords(expected)
            keywords = Branch(dict, (*names, "out"), (*values, _keyword(structure, "out")))
            expected = expected._replace(children=(expected.children[0], keywords))
        if (sorted_leaves := sort_leaves(expected, structure, leaves)) is None:
            labels = (_Name(x.name) for x in interface.inputs)
            args, kwargs = trees.unflatten(interface.arguments, labels)
            shown = ", ".join([*map(repr, args), *(f"{key}={x!r}" for key, x in kwargs.items())])
            raise TypeError(
                f"this module must be called as it was traced: {interface.name}({shown})"
            )
        return sorted_leaves

    def _checked(self, given: list[Any]) -> list[Any]:
        """The inputs that `given` starts with, its numbers converted."""
        for x, (name, _, by_value) in zip(given, self.passed_inputs, strict=False):
            if by_value != arrays.is_number(x):
                wanted = "a number" if by_value else "an array"
                raise TypeError(f"{name} must be {wanted}, not {type(x).__name__}")
        return list(map(_converted, given, self.passed_inputs))


_SIGNATURE = inspect.signature(lambda *args, out=None, **kwargs: None)


def _unpickle(saved: bytes) -> Module:
    from foldry.runtime.saved import saving

    return saving.decode(io.BytesIO(saved), "the pickled module")


class _Name(str):
    """Shows without quotes, even inside a container."""

    __repr__ = str.__str__


def _keywords(arguments: Structure) -> Branch:
    assert isinstance(arguments, Branch) and isinstance(arguments.children[1], Branch)
    return arguments.children[1]


def _keyword(arguments: Structure, name: str) -> Structure:
    _, names, values = _keywords(arguments)
    return values[names.index(name)]


def _converted(x: Any, expected: Input) -> Any:
    """A Python number takes the type that was traced, as it would beside an array of that type."""
    if type(x) not in (int, float):
        return x
    dtype = expected.spec.dtype
    if dtype == np.dtype(type(x)) and arrays.fits_a_word(x):
        return x
    return dtype.type(x) if np.result_type(x, dtype) == dtype else x
