"""A compiled graph, ready to call."""

import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from foldry import trees
from foldry.runtime import arrays
from foldry.runtime.arrays import DeviceArray
from foldry.runtime.dispatch import Dispatcher, Memo, Prepared, fixed_leaves
from foldry.runtime.plan import Layout, Plan, Variants, make_plan
from foldry.runtime.program import Program
from foldry.trees import Outline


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

    def _forget(self) -> None:
        super()._forget()
        self._launchers = Memo[Callable[..., Any]]()

    def __repr__(self) -> str:
        return f"<foldry.Module {self.program.interface.name} for {self.target}>"

    def bind(self, inputs: Sequence[Any], captured: Sequence[Any]) -> Callable[..., Any]:
        """A function from adopted arrays like the user's `inputs` to the traced function's result."""
        launch = self._launcher([arrays.adopt(x) for x in (*inputs, *captured)])
        if captured:
            bare = launch
            launch = lambda *inputs: bare(*inputs, *map(arrays.adopt, captured))  # noqa: E731
        outline = self.program.interface.results
        as_tensors = any(arrays.is_tensor(x) and x.is_cpu for x in inputs)
        if outline is None:
            return (lambda *inputs: arrays.as_tensor(launch(*inputs))) if as_tensors else launch
        single = len(self.program.outputs) == 1

        def call(*inputs: Any) -> Any:
            results = [launch(*inputs)] if single else launch(*inputs)
            return trees.unflatten(
                outline, map(arrays.as_tensor, results) if as_tensors else iter(results)
            )

        return call

    def _launcher(self, examples: list[Any]) -> Callable[..., Any]:
        layouts = list(map(arrays.layout_of, examples))
        places = [
            (type(x), type(x.owner), x.device) if type(x) is DeviceArray else type(x)
            for x in examples
        ]
        key: Hashable = (*layouts, *places)
        launch = self._launchers.get(key, ())
        if launch is None:
            count = len(self.program.interface.inputs)
            plan = make_plan(self.program, self.kernels, layouts[:count], layouts[count:])
            launch = self.device.launcher(self.program, plan, examples)
            self._launchers.put(key, (), (), launch)
        return launch

    def _inputs_among(
        self, outline: Outline, leaves: list[Any]
    ) -> tuple[list[Any], tuple[int, ...]]:
        interface = self.program.interface
        fixed = fixed_leaves(interface.arguments, outline, leaves)
        if fixed is None:
            args, kwargs = trees.unflatten(
                interface.arguments, (_Name(x.name) for x in interface.inputs)
            )
            shown = ", ".join([*map(repr, args), *(f"{key}={x!r}" for key, x in kwargs.items())])
            raise TypeError(
                f"this module must be called as it was traced: {interface.name}({shown})"
            )
        inputs = [x for number, x in enumerate(leaves) if number not in fixed]
        for x, (name, _, by_value) in zip(inputs, interface.inputs, strict=False):
            if by_value != arrays.is_number(x):
                raise TypeError(
                    f"{name} must be {'a number' if by_value else 'an array'}, not {type(x).__name__}"
                )
        return inputs, fixed

    def _prepare(self, outline: Outline, leaves: list[Any], adopted: list[Any]) -> Prepared:
        inputs, fixed = self._inputs_among(outline, leaves)
        return Prepared(self.bind(inputs, self.captured), fixed)

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (out := kwargs.pop("out", None)) is None:
            return super()._dispatch(args, kwargs)
        leaves, outline = trees.flatten((args, kwargs), arrays.is_leaf)
        inputs = [
            arrays.adopt(x) for x in (*self._inputs_among(outline, leaves)[0], *self.captured)
        ]
        given, _ = trees.flatten(out, arrays.is_array)
        if len(given) != len(self.program.outputs):
            raise TypeError(f"out must hold {len(self.program.outputs)} arrays, not {len(given)}")
        outputs = list(map(arrays.adopt, given))
        if not self.program.flags and _can_write_directly(given, outputs, inputs):
            self._launcher(inputs + outputs)(*inputs, *outputs)
        else:
            results, _ = trees.flatten(super()._dispatch(args, kwargs), arrays.is_array)
            arrays.copy_into(given, results, casting="equiv")
        return out


class _Name(str):
    __repr__ = str.__str__


def _can_write_directly(
    given: Sequence[Any], outputs: Sequence[Any], inputs: Sequence[Any]
) -> bool:
    """Kernels read and write some elements twice, so an output may overlap nothing."""
    spans = list(map(_span, [*outputs, *(x for x in inputs if not arrays.is_number(x))]))
    return all(
        arrays.is_writable_in_place(original, output)
        and not any(
            low < spans[number][1] and spans[number][0] < high for low, high in spans[number + 1 :]
        )
        for number, (original, output) in enumerate(zip(given, outputs, strict=True))
    )


def _span(x: Any) -> tuple[int, int]:
    if type(x) is np.ndarray:
        return np.lib.array_utils.byte_bounds(x)
    layout: Layout = x.layout
    moves = [(size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True)]
    low, high = (sum(extreme(move, 0) for move in moves) for extreme in (min, max))
    return x.address + low, x.address + high + layout.dtype.itemsize
