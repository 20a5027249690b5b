"""Random programs, layouts and schedules.

`python tests/support/fuzzing.py 0 1000` runs those seeds.
"""

import ctypes
import math
import mmap
import random
import sys
import warnings
from typing import NamedTuple

import matrix
import numpy as np
from oracle import assert_within_bounds

import foldry
from foldry import pipeline
from foldry.compiler import ir
from foldry.core import dtypes
from foldry.targets.names import resolve

CPU_TARGETS = [
    name
    for name in ("x86:avx512", "x86:avx2", "x86:baseline", "aarch64")
    if not resolve(name).device.lacking()
]

_SIZES = [1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 24, 31, 32, 33, 48, 65, 100, 129, 257, 1031]
_TYPES = [*[dtypes.FLOAT32] * 12, *[dtypes.FLOAT64] * 2, *dtypes.SUPPORTED]
_SCOPE = {"np": np, "foldry": foldry, "matrix": matrix}

# {a} and {b} are earlier values, {axis} is one axis of {a} and {axes} any number of them.
_MAPS = [
    "{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} * {a}", "{a} / (abs({b}) + 1)", "-{a}", "abs({a})",
    "np.maximum({a}, {b})", "np.where({a} > 0, {a}, {b})", "{a} * 3", "{a} > {b}", "{a} ^ {b}",
    "np.exp(-abs({a}))", "np.tanh({a})", "np.sqrt(abs({a}))", "np.log1p(abs({a}))", "np.sin({a})",
    "{a}.astype('f8')", "{a}.astype('f2')", "{a}.real",
]  # fmt: skip
_FOLDS = [
    *(f"np.{name}({{a}}, {{axes}}, keepdims={{keep}})" for name in [
        "sum", "sum", "sum", "max", "max", "min", "mean", "var", "std", "any", "count_nonzero",
        "nanmean", "nanstd", "nanmax", "nansum",
    ]),
    "{a}.argmax({axis}, keepdims={keep})", "{a}.argmin({axis}, keepdims={keep})", "{a}.argmax()",
    "{a}.sum({axes}, keepdims={keep}, where={b} > 0)", "np.linalg.norm({a}, axis={axis})",
    "{a} - {a}.mean({axes}, keepdims=True)", "{a} - {b}.max({axes}, keepdims=True)",
    "matrix.softmax({a}, {axes})", "matrix.standardise({a}, {axes})", "{a} @ {b}.T",
    "foldry.logsumexp({a}, {axes})", "foldry.log_softmax({a}, {axis})",
    "matrix.TwoLargest()(np.fmax({a}, 0), {axes}, {keep})[1]",
    "matrix.LastPositive()({a}, {axes})[0]",
    "(({a}[:, None] - {b}) ** 2).sum(-1)",
]  # fmt: skip
_VIEWS = [
    "{a}.T", "np.moveaxis({a}, {axis}, 0)", "np.flip({a}, {axis})", "{a}[..., ::2]", "{a}[1:]",
    "{a}[..., 1:] - {a}[..., :-1]", "{a}[..., -1]", "np.expand_dims({a}, {axis})", "{a}.ravel()",
    "{a}.reshape({shape})", "{a}.reshape({shape})", "{a}.reshape({b}.shape)",
    "np.concatenate([{a}, {b}], {axis})", "np.stack([{a}, {b}], {axis})",
    "np.take({a}, [-1, 0, -1, 0], {axis})", "np.take({a}, np.arange(11) % -2, {axis})",
    "np.take_along_axis({a}, {a}.argmax({axis}, keepdims=True), {axis})",
]  # fmt: skip


class Trial(NamedTuple):
    source: str
    inputs: tuple[np.ndarray, ...]
    target: str
    schedule: foldry.CpuSchedule | None

    @property
    def fn(self):
        return _define(self.source)

    def __str__(self):
        layouts = [f"{x.dtype}{list(x.shape)} with strides {x.strides}" for x in self.inputs]
        return "\n".join([self.source, *layouts, f"{self.target}, {self.schedule}"])


def _define(source):
    scope = dict(_SCOPE)
    exec(source, scope)
    return scope["fn"]


def guarded(x, at_end):
    """A copy with the same strides, whose last (or first) byte borders on a forbidden page."""
    low, high = np.lib.array_utils.byte_bounds(x) if x.size else (x.ctypes.data,) * 2
    page = mmap.PAGESIZE
    room = math.ceil((high - low) / page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for start in (0, page + room):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + (room - (high - low)) * at_end
    ctypes.memmove(memory.ctypes.data + start, low, high - low)
    return np.ndarray(x.shape, x.dtype, memory, start + x.ctypes.data - low, x.strides)


def random_schedule(choose):
    loops = ["kept", "reduced", "nested"]
    return foldry.CpuSchedule(
        vector=choose.choice(loops),
        lanes=choose.choice([1, 2, 4, 4, 8, 8, 16, 32]),
        unroll=choose.choice([1, 2, 4, 8]),
        strip=choose.choice([1, 1, 2, 5, 64]),
        flatten=tuple(choose.choices(loops, k=choose.choice([0, 0, 1, 1, 2]))),
        split=choose.choice([0, 0, 3, 64]),
        grain=choose.choice([1, 1, 50]),
        rows=choose.choice(["recomputed", "resident", "merged"]),
        search=choose.random() < 0.5,
        streams=choose.choice([1, 1, 2, 8]),
        bypass=choose.random() < 0.5,
        abreast=choose.choice([1, 2, 4, 8]),
        prefetch=choose.random() < 0.5,
        scratch=choose.choice([2**12, 5_000, 2**18, 2**18]),
        block=choose.choice([1, 3, 16]),
        kept_unroll=choose.choice([1, 1, 2, 4]),
    )


def _random_array(choose, shape, dtype):
    rng = np.random.default_rng(choose.getrandbits(32))
    order, steps = list(range(len(shape))), [1] * len(shape)
    if choose.random() < 0.5:
        choose.shuffle(order)
    if choose.random() < 0.4:
        steps = choose.choices([1, 1, 1, -1, 2, -2, 3, 0], k=len(shape))
    room = [size * abs(step) if step else 1 for size, step in zip(shape, steps, strict=True)]
    x = matrix.sample(rng, [room[axis] for axis in order], dtype)
    if choose.random() < 0.2:
        x[...] = rng.integers(0, 3, x.shape)
    if dtype in dtypes.FLOATS and x.size and choose.random() < 0.2:
        x.flat[rng.integers(x.size, size=3)] = rng.choice([np.nan, np.inf, -np.inf], 3)
    x = x.transpose(np.argsort(order))[(*(slice(None, None, step or 1) for step in steps), ...)]
    return guarded(np.broadcast_to(x, shape), at_end=choose.random() < 0.6)


def _random_inputs(choose):
    most = choose.choice([500, 5_000, 5_000, 30_000, 30_000, 300_000])
    shape = []
    for _ in range(choose.choice([1, 2, 2, 2, 3, 3, 4, 5])):
        shape.append(choose.choice([n for n in _SIZES if n * math.prod(shape) <= most]))
    if most > 100_000 or choose.random() < 0.2:
        shape[choose.randrange(len(shape))] *= most // math.prod(shape)
    if choose.random() < 0.06:
        shape[choose.randrange(len(shape))] = 0
    choose.shuffle(shape)
    shapes = [shape]
    for _ in range(choose.choice([0, 0, 1, 2])):
        shapes.append([choose.choice([n, n, 1]) for n in shape[choose.randrange(len(shape)) :]])
    dtype = choose.choice(_TYPES)
    types = [choose.choice([dtype, dtype, choose.choice(_TYPES)]) for _ in shapes]
    return tuple(map(_random_array, [choose] * len(shapes), shapes, types))


def _random_line(choose, shapes):
    names = list(shapes)
    a, b = choose.choice([names[-1], names[-1], choose.choice(names)]), choose.choice(names)
    rank, size = len(shapes[a]), math.prod(shapes[a])
    factors = []
    for _ in range(choose.randint(1, 3)):
        factors.append(choose.choice([n for n in _SIZES if size % n == 0]))
        size //= factors[-1]
    return choose.choice(choose.choice([_MAPS, _MAPS, _FOLDS, _FOLDS, _FOLDS, _VIEWS])).format(
        a=a,
        b=b,
        axis=choose.randrange(max(rank, 1)),
        axes=tuple(choose.sample(range(rank), min(rank, choose.choice([1, 1, 1, 2, 3])))),
        keep=choose.random() < 0.6,
        shape=tuple(choose.sample([*factors, size], len(factors) + 1)),
    )


def trial(seed):
    choose = random.Random(seed)
    inputs = _random_inputs(choose)
    shapes = {f"x{n}": x.shape for n, x in enumerate(inputs)}
    source, length = f"def fn({', '.join(shapes)}):\n", len(shapes) + choose.randint(1, 5)
    while len(shapes) < length:
        name = f"v{len(shapes)}"
        longer = f"{source}    {name} = {_random_line(choose, shapes)}\n"
        try:
            graph = foldry.trace(_define(f"{longer}    return {name}"), *inputs)
        except (TypeError, ValueError, IndexError, foldry.UnsupportedError):
            continue
        if max(math.prod(node.shape) for node in ir.walk(graph.roots)) <= 400_000:
            source, shapes[name] = longer, graph.outputs[0].spec.shape
    computed = list(shapes)[len(inputs) :]
    returned = [name for name in computed if source.count(name) == 1 or choose.random() < 0.15]
    return Trial(
        f"{source}    return {', '.join(returned)}",
        inputs,
        choose.choice(CPU_TARGETS),
        random_schedule(choose) if choose.random() < 0.7 else None,
    )


def _with_named_sizes(fn, inputs):
    """The graph in which even the sizes 0 and 1 come as a surprise, if the function allows that."""
    longest = max(inputs, key=np.ndim).shape
    specs = [
        foldry.Spec((n if n == 1 and n not in longest else f"n{n}" for n in x.shape), x.dtype)
        for x in inputs
    ]
    try:
        return foldry.trace(fn, *specs)
    except (TypeError, ValueError, foldry.UnsupportedError):
        return None


def run(fn, inputs, target="cpu", schedule=None, label="result", named=False):
    """Compile for these very layouts, write into guarded outputs, and check the results."""
    graph = foldry.trace(fn, *inputs)
    compiled = (named and _with_named_sizes(fn, inputs)) or graph
    module = pipeline.lazy_module(compiled, resolve(target), schedule)
    outputs = [
        guarded(np.full(output.spec.shape, 77).astype(output.spec.dtype), at_end=True)
        for output in graph.outputs
    ]
    module(*inputs, out=outputs)
    assert_within_bounds(graph, inputs, outputs, label)
    return module


def run_seed(seed):
    with warnings.catch_warnings(action="ignore"):
        drawn = trial(seed)
    label = f"seed {seed}\n{drawn}\nresult"
    if drawn.schedule is None and seed % 2:  # jit traces with names for the long sizes
        results = foldry.jit(drawn.fn, target=drawn.target)(*drawn.inputs)
        assert_within_bounds(foldry.trace(drawn.fn, *drawn.inputs), drawn.inputs, results, label)
    else:
        run(drawn.fn, drawn.inputs, drawn.target, drawn.schedule, label, named=seed % 3 == 0)


if __name__ == "__main__":
    for number in range(*map(int, sys.argv[1:])):
        print(number, end="\r")
        run_seed(number)
