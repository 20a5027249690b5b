"""Random Python programs, run plainly and under `jit`.

`python tests/support/programs.py 0 99` runs those seeds.
Every value is a small whole number, so that no rounding can flip a branch and results are equal.
"""

import contextlib
import itertools
import numbers
import random
import sys
from collections import Counter
from typing import NamedTuple
from unittest import mock

import numpy as np

import foldry
from foldry.frontend.api.habits import Habit
from foldry.frontend.tracing import pending, running
from foldry.frontend.tracing.fusing import Fused

SMALL, LARGE = (4, 6), (256, 258)
CALLS = 6

_PRELUDE = """\
import contextlib
import numpy as np

class Box:
    shift = 1

    @property
    def twice(self):
        return 2 * self.scale

    def apply(self, v):
        return v * self.scale - self.shift

    def step(self):
        self.array += 1
        return self.array

class Noting:
    def __enter__(self):
        log.append("enter")
        G[0] += 1

    def __exit__(self, kind, error, traceback):
        log.append(kind)
        box.array[-1] -= 1
        return kind is ValueError

def helper(v, by=2):
    return abs(v) - by

def pair(*vs, **named):
    return vs[0] + 1, named["other"]

def bump(v):
    v += 1
    return v

def drain(v):
    for turn in range(2):
        G[turn] -= 1
        yield v + turn

def offsetting(offset):
    return lambda v: v + offset

log, box, offset = [], Box(), offsetting(1)
"""

# {a} is an array, {v} a variable, {p} a place that holds an array, {m} a mask, {s} a number,
# {c} a condition and {k} a digit. {b} and {t} are an array and a number brought back into range.
_CLOSED = {
    "v": ["x", "y", "u", "w"],
    "p": ["{v}"] * 8 + ["G", "box.array", "state['array']", "items[0]", "items[-1]"],
    "a": [
        "{a} + {a}", "{a} - {a}", "{a} * {k}", "-{a}", "abs({a})", "{a} + {s}", "{a} * {m}",
        "np.maximum({a}, {a})", "np.where({m}, {a}, {s})", "{a} - {a}.max(0)", "{a}[::-1]",
        "{a} - {a}.min(1, keepdims=True)", "helper({a})", "helper(by={s}, v={a})", "offset({a})",
        "box.apply({a})", "pair({a}, other={p})[0]", "sum([{p} * j for j in range(3)])",
        "sum(e + 1 for e in ({a}, {p}))", "{a}.astype(float)", "np.asarray({a})",
        "(lambda e: e - {p})({a})", "{a} if n > 1 else {a}",
    ],
    "b": ["np.clip({a}, -{k}, 9)", "{a} % 7 - 3"],
    "m": ["{a} > {k}", "{p} < {p}", "{p} != {s}"],
    "s": [
        "{k}", "n", "r", "K", "box.scale", "box.twice", "state['count']", "{a}.max()",
        "{a}.sum() % 5", "{a}[1, 2]", "len({p}) % 3", "{m}.sum() % 4", "{p}[{m}].sum() % 3",
    ],
    "t": ["{s} % 5"],
    "c": ["n > {k}", "K == 2", "box.scale < 2", "{p}.ndim == 2", "isinstance({s}, int)"],
    "view": [
        "{p}", "{p}[::-1]", "{p}[:, ::-1]", "{p}.T.T", "np.asarray({p})", "{p}[...]",
        "{p}.reshape(x.shape)", "{p}.astype(float, copy=False)", "{p}.copy()",
    ],
    "line": [
        "{v} = {b}", "{v} = {b}", "r = {t}", "{v}, {v} = {b}, {p}", "{v} = {view}",
        "{v}, {v} = pair({b}, other={p})", "u = {b}\nu[{m}] = {k}", "w = {b}\nw += {t}",
        "u = {b}\nu[1:] = {b}[:-1]", "if {c}:\n{block}", "if {c}:\n{block}\nelse:\n{block}",
        "cell = np.asarray({b}.max())\nalias = cell\ncell += {k}\nr = alias[()]",
        "for _ in range(2):\n{block}", "with np.errstate(all='ignore'):\n{block}",
    ],
}  # fmt: skip
_ONLY_OPEN = {
    "a": [
        "np.sort({a}, axis=0)", "{a} if {c} else {a}", "box.step()", "bump({p})",
        "sum(drain({a}))", "{a} + rng.integers(0, 3, x.shape)",
    ],
    "s": [
        "float({a}.min())", "int({a}.max())", "len({p}[{m}]) % 3", "{p}[{m}].max()",
        "max({s}, {s})", "6 // n", "{p}[np.array([n * n * 20]), 0].sum()",
    ],
    "c": [
        "{s} > {k}", "{s} > {s}", "{m}.any()", "not {m}.all()", "{p} is {p}", "{c} and {c}",
        "np.shares_memory({p}, {p})", "0 < {s} < 4",
    ],
    "line": [
        "{p} += {b}", "{p} -= {t}", "{p} *= -1", "{p}[{m}] = {t}", "{p}[{m}] += 1",
        "{p}[1:] = {b}[:-1]", "{p}[0, 1] = {t}", "{p}[:, 2] += 1", "{p}.fill({k})",
        "np.minimum({b}, {k}, out={p})", "np.copyto({p}, {b})", "{p}.sort()", "{p}.flat[3] = {k}",
        "put = {p}.__setitem__\nput(0, {k})", "log.append({a}.max().item())",
        "{p} = {b}", "{p} = {view}", "{v} = {b}\n{v} = {view}\n{v} += 1", "bump({view})",
        "log.append({s})", "log.append({a})", "items.append({b})", "K = int({t})",
        "state['count'] += 1", "box.scale = int({t})", "kept.append({b})", "kept.append({p})",
        "for {v} in kept[:2]:\n{block}", "for {v} in ({b}, {view}):\n{block}",
        "for {v} in drain({b}):\n{block}", "kept += [e + 1 for e in ({b}, {p})]",
        "while fuel and {c}:\n    fuel -= 1\n{block}",
        "for _ in range(3):\n{block}\n    if {c}:\n        break\nelse:\n{block}",
        "try:\n{block}\n    {exit}\nexcept (ValueError, IndexError) as error:\n"
        "    log.append(type(error))\n{block}",
        "try:\n{block}\n    {exit}\nfinally:\n{block}", "with Noting():\n{block}\n    {exit}",
        "with contextlib.suppress(ArithmeticError):\n{block}", "{exit}",
        "def inner(e):\n    nonlocal w\n    w = {b}\n    return e + 1\n{v} = inner({b})",
    ],
    "exit": ["if {c}: raise ValueError({t})", "if {c}: return {a}, kept", "r = {t}"],
}  # fmt: skip
_OPEN = {key: _CLOSED.get(key, []) + _ONLY_OPEN.get(key, []) for key in _CLOSED | _ONLY_OPEN}
_LEAVES = {"a": ["{p}"], "s": ["{k}", "n", "r", "K"], "line": ["{v} = {b}"], "c": ["n > {k}"]}

# What the caller does between calls.
_CHANGES = [
    "pass", "pass", "K += 1", "n = (n + 1) % 5", "G = fresh()", "G[1] += 1", "x = fresh()",
    "x[0] -= 2", "y = x", "y = G", "x = box.array[::-1]", "y = np.asfortranarray(y)",
    "box.scale += 1", "Box.shift += 1", "box.shift = 5", "box.array = fresh()", "box.array = G",
    "state['count'] += 1", "state['array'] = x", "items.append(fresh())", "items[0] = y",
    "offset = offsetting(3)", "offset.__closure__[0].cell_contents += 1",
    "helper.__defaults__ = (4,)", "helper.__code__ = (lambda v, by: v + by).__code__",
    "y = fresh().astype(int)", "y = fresh(); y.flags.writeable = False",
]  # fmt: skip
_SETUP = """\
x, y, G, box.array, items = fresh(), fresh(), fresh(), fresh(), [fresh()]
n, K, box.scale, state = 2, 1, 1, {"count": 0, "array": fresh()}
"""


class Program(NamedTuple):
    seed: int
    source: str
    changes: list[str]  # one before each call

    def __str__(self):
        function = self.source.removeprefix(_PRELUDE)
        return f"# seed {self.seed}\n{function}\n# before each call: {self.changes}"


def generate(seed):
    """Every third seed keeps to what `jit` can prove closed."""
    rng, is_closed = random.Random(seed), seed % 3 == 0
    grammar = _CLOSED if is_closed else _OPEN

    def expand(symbol, depth, nesting):
        if symbol == "k":
            return str(rng.randint(1, 4))
        if symbol == "block":
            lines = [expand("line", 0, nesting + 1) for _ in range(rng.randint(1, 2))]
            return "\n".join(f"    {line}" for line in "\n".join(lines).splitlines())
        is_deep = nesting > 2 if symbol == "line" else depth > rng.randint(1, 3)
        choices = _LEAVES[symbol] if is_deep and symbol in _LEAVES else grammar[symbol]
        first, *rest = rng.choice(choices).split("{")
        for piece in rest:
            inner, text = piece.split("}")
            first += expand(inner, depth + 1, nesting) + text
        return f"({first})" if symbol in "abmstc" and " " in first else first

    lines = ["u, w, r, fuel, kept = x + 1, y * 2 - x, 0, 3, []"]
    lines += [expand("line", 0, 1) for _ in range(rng.randint(1, 3 if is_closed else 7))]
    if is_closed:
        lines.append(f"return {expand('a', 2, 0)} + u, {expand('s', 0, 0)}, (w + r).sum(0)")
    else:
        lines = ["global G, K", *lines, f"return {expand('view', 0, 0)}, u, w, r, kept"]
    body = "".join(f"    {line}\n" for line in "\n".join(lines).splitlines())
    changes = [rng.choice(_CHANGES) if call % 2 == 0 else "pass" for call in range(CALLS)]
    return Program(seed, f"{_PRELUDE}def f(x, y, n, items):\n{body}", changes)


def _world(program, shape):
    rng = np.random.default_rng(program.seed)
    scope = {"__name__": "program", "rng": rng}
    scope["fresh"] = lambda: rng.integers(-4, 7, shape).astype(float)
    exec(compile(program.source + _SETUP, f"<program {program.seed}>", "exec"), scope)
    return scope


def _observe(fn, scope):
    """All that a caller could see after one call."""
    try:
        result = fn(*(scope[name] for name in ("x", "y", "n", "items")))
    except Exception as error:
        result = type(error), [x for x in error.args if isinstance(x, numbers.Number)]
    seen = {name: scope[name] for name in ("x", "y", "G", "K", "items", "state", "log")}
    draws = scope["rng"].bit_generator.state["state"]["state"]
    return {"result": result, "box": vars(scope["box"]), "draws": draws, **seen}


def _leaves(x, path=""):
    yield path, x
    if isinstance(x, tuple | list | dict):
        for key in x if isinstance(x, dict) else range(len(x)):
            yield from _leaves(x[key], f"{path}[{key!r}]")


def _assert_same(actual, expected):
    actual, expected = dict(_leaves(actual)), dict(_leaves(expected))
    results = [[x["['result']"] for x in (actual, expected)]]
    assert list(actual) == list(expected), f"other structures, with the results {results}"
    for path, wanted in expected.items():
        got = actual[path]
        assert type(got) is type(wanted), f"{path} is {got!r}, not {wanted!r}"
        if isinstance(wanted, np.ndarray):
            np.testing.assert_array_equal(got, wanted, path, strict=True)
            assert got.flags.writeable == wanted.flags.writeable, f"{path} is writeable, or not"
        elif not isinstance(wanted, tuple | list | dict):
            assert got == wanted, f"{path} is {got!r}, not {wanted!r}"
    arrays = [path for path, x in expected.items() if isinstance(x, np.ndarray)]
    for a, b in itertools.combinations(arrays, 2):
        got, wanted = ((x[a] is x[b], np.may_share_memory(x[a], x[b])) for x in (actual, expected))
        assert got == wanted, f"{a} and {b}: (identical, sharing) is {got}, not {wanted}"


@contextlib.contextmanager
def _counting(counts):
    """Counts the launches of deferred work, and the graphs that are proved closed."""
    launch, bound = pending.Pending._launch, Fused._bound

    def counted_launch(self, places, stored):
        launch(self, places, stored)
        counts["batches"] += stored[0].value is not None

    def counted_bound(self, *args):
        prepared = bound(self, *args)
        counts["proofs"] += not self.is_pure
        return prepared

    with (
        mock.patch.object(pending.Pending, "_launch", counted_launch),
        mock.patch.object(Fused, "_bound", counted_bound),
    ):
        yield


@contextlib.contextmanager
def _deferring_everything(cost):
    with (
        mock.patch.multiple(pending, LARGE=0, _PLANNING=0, _LAUNCHING=0),
        mock.patch.multiple(running, _ROUTING=cost, _RECORDING=0),
    ):
        yield


def check(seed, shape=SMALL):
    """Compares the two runs, and tells whether `jit` ran deferred kernels and whether it replayed.

    Small arrays are treated as large ones. Some seeds run out of patience, as long loops do.
    """
    program, counts = generate(seed), Counter()
    plain, jitted = _world(program, shape), _world(program, shape)
    fn = foldry.jit(jitted["f"])
    cost = running._PATIENCE // 40 if seed % 5 == 1 else 0
    patches = _deferring_everything(cost) if shape == SMALL else contextlib.nullcontext()
    with patches, _counting(counts):
        for call, change in enumerate(program.changes):
            exec(change, plain)
            exec(change, jitted)
            proofs, expected = counts["proofs"], _observe(plain["f"], plain)
            with mock.patch.object(
                Habit, "__call__", autospec=True, side_effect=Habit.__call__
            ) as spy:
                actual = _observe(fn, jitted)
            counts["replays"] += not spy.called and proofs == counts["proofs"]
            try:
                _assert_same(actual, expected)
            except AssertionError as error:
                raise AssertionError(f"{program}\n# call {call}: {error}") from None
    return {name for name in ("batches", "replays") if counts[name]}


def main(first, last):
    totals = Counter()
    for seed in range(first, last + 1):
        try:
            totals.update(["passed", *check(seed, LARGE if seed % 10 == 7 else SMALL)])
        except AssertionError as error:
            totals["failed"] += 1
            print(error, end="\n\n", flush=True)
    print(dict(totals))
    return bool(totals["failed"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:3])))
