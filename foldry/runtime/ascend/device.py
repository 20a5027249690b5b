"""Runs a plan as an Ascend card would: tile programs in the simulator, and the rest on the CPU."""

import dataclasses
import functools
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foldry.abi import tile_program as tiles
from foldry.abi.program import Program
from foldry.abi.tile_program import HostStep, TileProgram
from foldry.abi.variant import Binary
from foldry.core import sizes
from foldry.runtime import debug, memory
from foldry.runtime.arrays import DeviceArray
from foldry.runtime.ascend import counts, simulator, tiling
from foldry.runtime.ascend.memory import POISON, Allocation
from foldry.runtime.ascend.products import Product, product_named
from foldry.runtime.cpu import device as cpu
from foldry.runtime.native.calls import Word
from foldry.runtime.plan import Launch, Plan

_FOR_HOST = b"host "
# All that a host step may call, by the IR's names.
HOST_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative,
    "abs": np.absolute, "max": np.maximum, "min": np.minimum, "sqrt": np.sqrt, "pow": np.power,
    "lt": np.less, "le": np.less_equal, "eq": np.equal, "select": np.where, "cast": np.asarray,
    "and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert, "exp": np.exp, "log": np.log,
}  # fmt: skip


def for_host(binary: Binary, host: cpu.Host) -> Binary:
    """Mark the CPU's code for a kernel as such, with what it needs of the CPU."""
    header = json.dumps([host.name, host.triple, sorted(host.features)]).encode()
    return dataclasses.replace(binary, code=_FOR_HOST + header + b"\n" + binary.code)


@dataclass(frozen=True)
class Simulated:
    """A simulated card as a module's device."""

    product: Product

    @property
    def name(self) -> str:
        return f"ascend:{self.product.name}"

    def launcher(self, program: Program, plan: Plan, examples: Sequence[Any]) -> Callable[..., Any]:
        if any(type(x) is DeviceArray for x in examples):
            raise ValueError(f"this module is for {self.name}, but was given an array on a GPU")
        runners = [
            _on_host(launch)
            if launch.binary.code.startswith(_FOR_HOST)
            else _Simulation(program.interface.name, launch, self.product)
            for launch in plan.launches
        ]

        given_outputs = len(examples) > len(program.interface.inputs)
        allocations = plan.allocations[len(program.outputs) if given_outputs else 0 :]
        allocators = [memory.allocator(*layout[:3]) for layout in allocations]
        finish = cpu.finisher(program, given_outputs)

        def call(*args: Any) -> Any:
            made = [allocate() for allocate in allocators]
            for fresh in made:
                Allocation(fresh).bytes.fill(POISON)
            for runner in runners:
                runner(*args, *made)
            return finish(made)

        return call


def device_named(name: str) -> Simulated:
    return Simulated(product_named(name))


def _on_host(launch: Launch) -> Callable[..., Any]:
    header, _, code = launch.binary.code.removeprefix(_FOR_HOST).partition(b"\n")
    name, triple, features = json.loads(header)
    if lacking := cpu.Host(name, triple, frozenset(features)).lacking():
        raise RuntimeError(f"this CPU cannot run a kernel made for {name}: it lacks {lacking}")
    bare = launch._replace(binary=dataclasses.replace(launch.binary, code=code))
    return cpu.runner([bare], (), list)


_decoded = functools.lru_cache(maxsize=256)(tiles.decode)


class _Simulation:
    """One kernel's passes, for arrays of fixed layouts."""

    def __init__(self, function: str, launch: Launch, product: Product) -> None:
        self.function, self.product, self.words = function, product, launch.words
        self.values = {name: word.value for name, word in launch.words.items()}
        self.programs = _decoded(launch.binary.code)
        self.tilings: dict[str, list[tiling.Tiling]] = {}

    def __call__(self, *args: Any) -> None:
        allocation = functools.cache(lambda number: Allocation(args[number]))
        for program in self.programs:
            pointers = {}
            for (name, _), address in zip(program.pointers, program.addresses, strict=True):
                array = max(self.words[word].argument for word in sizes.names(address))
                start = allocation(array).first + sizes.evaluate(address, self.values)
                pointers[name] = simulator.Address(array, allocation(array), start)
            self._run(program, pointers, _host_values(program.host, self.words, args))

    def _run(
        self,
        program: TileProgram,
        pointers: Mapping[str, simulator.Address],
        numbers: Mapping[str, Any],
    ) -> None:
        if program.symbol not in self.tilings:
            starts = {name: address.start for name, address in pointers.items()}
            arrays = {name: address.array for name, address in pointers.items()}
            chosen = tiling.launches(program.work, self.values, starts, self.product, arrays)
            self.tilings[program.symbol] = chosen
        for tiled in self.tilings[program.symbol]:
            known = {**self.values, **tiled._asdict()}
            arguments = {name: known[name] for name in program.indices}
            arguments.update((name, numbers[name]) for _, name in program.numbers)
            seen = simulator.launch(program, self.product, tiled.cores, arguments, pointers)
            counts.publish(seen)
            if debug.enabled():
                print(f"foldry: {self.function}: {seen}", file=sys.stderr)


def _host_values(
    steps: Sequence[HostStep], words: Mapping[str, Word], args: Sequence[Any]
) -> dict[str, Any]:
    values: dict[str, Any] = {}
    with np.errstate(all="ignore"):
        for name, op, dtype, operands in steps:
            if op == "const":
                value = tiles.Constant(dtype, *operands).value
            elif op != "param":
                value = HOST_FUNCTIONS[op](*(values[operand] for operand in operands))
            elif (word := words[operands[0]]).argument >= 0:
                value = args[word.argument]
            else:
                value = np.frombuffer(word.value.to_bytes(8, "little", signed=True), dtype)[0]
            values[name] = np.asarray(value).astype(dtype)[()]
    return values
