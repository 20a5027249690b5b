"""What a jit function takes and gives, and that it is never stale."""

import collections
import copy
import ctypes
import dataclasses
import gc
import inspect
import mmap
import pickle
import sys
import weakref

import numpy as np
import pytest

import foldry
from foldry.runtime import dispatch

SCALE = 2.0
ONES = np.ones(4, "float32")
Pair = collections.namedtuple("Pair", "a b")


@foldry.jit
def scaled(x, factor=1.0):
    """Its docstring."""
    return x.sum() * SCALE * factor


@dataclasses.dataclass
class Layer:
    gain: float

    @foldry.jit
    def apply(self, x):
        return x.sum() * self.gain


@dataclasses.dataclass(frozen=True)
class Options:
    gain: float


@pytest.fixture
def x():
    return np.ones(4, "float32")


@pytest.mark.parametrize("pack", [list, tuple, Pair._make])
def test_sequences_in_and_out(pack, x, repeated):
    swap = foldry.jit(lambda xs: pack([xs[1].sum(), xs[0].sum()]))
    assert repeated(swap, pack([x, x * 2])) == pack([8, 4])


@pytest.mark.parametrize("mapping", [dict, collections.OrderedDict])
def test_containers_that_change_between_calls(mapping, x, repeated):
    sums = foldry.jit(lambda d: {key: sum(y.sum() for y in ys) for key, ys in d.items()})
    given = mapping(a=[x])
    assert repeated(sums, given) == {"a": 4}
    given["a"].append(x)
    assert repeated(sums, given) == {"a": 8}
    given["b"] = given.pop("a")
    assert repeated(sums, given) == {"b": 8}


def test_keywords(x, repeated):
    minus = foldry.jit(lambda a, b: (a - b).sum())
    assert repeated(minus, a=x * 3, b=x) == 8
    assert repeated(minus, b=x * 3, a=x) == -8
    assert repeated(minus, x * 3, b=x) == 8


def test_a_new_number_compiles_nothing(x, repeated):
    for kind in (float, int, np.float32, np.int8):
        scaled(x, kind(1))
        before = foldry.cache_info()[:2]
        assert [scaled(x, kind(n)) for n in (-3, 0, 5, 7)] == [-24, 0, 40, 56]
        assert foldry.cache_info()[:2] == before


def test_integers_at_the_edge_of_a_word(x, repeated):
    times = foldry.jit(lambda x, n: x.sum() * n)
    for n in (3, -(2**63), 2**70, 2**63, 2**71, 5):
        assert repeated(times, x, n) == 4.0 * n


@pytest.mark.parametrize("kind", [int, np.int64, np.int8])
def test_numbers_whose_value_matters(kind, repeated):
    grid = np.arange(9.0).reshape(3, 3)
    along = foldry.jit(lambda x, axis: x.sum(axis))
    for axis in (0, 1, -2, 1, 0):
        np.testing.assert_array_equal(repeated(along, grid, kind(axis)), grid.sum(axis))


def test_equal_values_that_can_be_told_apart(x, repeated):
    describe = foldry.jit(lambda x, value: (x.sum(), repr(value)))
    for value in (1, True, np.True_, 1.0, 1 + 0j, 0.0, -0.0, 0j, -0j, Options(1), Options(1.0)):
        assert repeated(describe, x, value)[1] == repr(value)
    for value in (1, True, 1.0):
        assert repr(foldry.jit(lambda x, value=value: (x.sum(), value))(x)[1]) == repr(value)


@pytest.mark.parametrize("numbers", [[1.5, 2, 3], [[1, 2], [3, 4]], list(range(5000))])
@pytest.mark.parametrize(
    "fn",
    [np.sum, lambda v: np.asarray(v).max(0), lambda v: (ONES * len(v * 2)).sum(), foldry.mean],
)
def test_a_list_of_plain_numbers_means_what_it_does_without_jit(fn, numbers, repeated):
    compiled = foldry.jit(fn)
    for values in (numbers, [*numbers[:-1], numbers[0]]):
        np.testing.assert_allclose(repeated(compiled, values), fn(values))


def test_methods_of_objects_that_change(x, repeated):
    first, second = Layer(2.0), Layer(2.0)
    assert repeated(first.apply, x) == repeated(second.apply, x) == 8
    second.gain = 3.0
    assert (first.apply(x), second.apply(x)) == (8, 12)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, layer: x.sum() + getattr(layer, "bias", 0),
        lambda x, layer: x.sum() + hasattr(layer, "bias"),
    ],
)
def test_an_attribute_that_appears_later(fn, x, repeated):
    compiled, layer = foldry.jit(fn), Layer(1.0)
    assert repeated(compiled, x, layer) == 4
    layer.bias = 1
    assert compiled(x, layer) == 5


def test_a_call_inside_a_trace_is_traced_however_often_it_has_run(x, repeated):
    weight = np.ones(4, "f")
    repeated(foldry.sum, weight)
    module = foldry.compile(foldry.trace(lambda x: x.sum() * foldry.sum(weight), x))
    weight += 1
    assert module(x) == 32


def test_arrays_with_arithmetic_of_their_own(x):
    class Labelled:
        shape, dtype = x.shape, x.dtype

        def __array__(self, dtype=None, copy=None):
            return x

        def __array_ufunc__(self, *args, **kwargs):
            return NotImplemented

    assert foldry.sum(Labelled()) == 4
    assert foldry.jit(lambda x: type(x))(Labelled()) is Labelled
    with pytest.raises(foldry.UnsupportedError, match="a Labelled as an argument"):
        foldry.jit(np.sum, strict=True)(Labelled())


class Picture:
    """As an image library's: it converts to a copy, and has no shape or type to show."""

    def __init__(self):
        self.pixels = [0, 0]

    def __setitem__(self, index, value):
        self.pixels[index] = value

    @property
    def __array_interface__(self):
        return {"shape": (2,), "typestr": "u1", "data": bytes(self.pixels), "version": 3}


@pytest.mark.parametrize(
    "make", [Picture, ctypes.c_uint8 * 2, lambda: mmap.mmap(-1, 2), lambda: bytearray(2)]
)
def test_buffers_that_change(make, repeated):
    buffer, total = make(), foldry.jit(lambda given: np.asarray(given).sum())
    assert repeated(total, buffer) == 0
    buffer[1] = 7
    assert total(buffer) == 7


def test_unhashable_arguments(x, repeated):
    part = foldry.jit(lambda x, where, names: x[where].sum() * len(names))
    names = {"a"}
    assert repeated(part, x, slice(3), names) == 3
    names.add("b")
    assert (part(x, slice(3), names), part(x, slice(2), names)) == (6, 4)


def test_equal_frozen_options_share_a_trace(x):
    fn = foldry.jit(lambda x, options: x.sum() * options.gain)
    first = Options(2.0)
    assert (fn(x, first), fn(x, Options(2.0)), fn.plans) == (8, 8, 1)


def test_a_global_even_through_a_nested_jit(x, monkeypatch, repeated):
    outer = foldry.jit(lambda x: scaled(x) + foldry.sum(x) + scaled(ONES))
    assert repeated(scaled, x) == 8 and repeated(outer, x) == 20
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert repeated(outer, x) == 28 and repeated(scaled, x) == 12
    assert "1 kernel " in foldry.jit(lambda x: scaled(x) + foldry.max(x)).explain(x)


@pytest.mark.parametrize("size", [4, 100_000])
def test_captured_arrays(size, repeated):
    x, weight = np.ones(size, "f"), np.ones(size, "f")
    direct = foldry.jit(lambda x: (x * weight).sum())
    derived = foldry.jit(lambda x: (x * (weight + 1)).sum())
    assert (repeated(direct, x), repeated(derived, x)) == (size, 2 * size)
    weight += 1
    assert (repeated(direct, x), repeated(derived, x)) == (2 * size, 3 * size)
    weight = np.zeros(size, "f")
    assert (direct(x), derived(x)) == (0, size)


def test_a_large_captured_array_is_not_traced_again(repeated, monkeypatch):
    x, weight = np.ones(100_000, "f"), np.ones(100_000, "f")
    monkeypatch.setitem(globals(), "ONES", np.ones(100_000, "f"))
    fn = foldry.jit(lambda x: (x * (weight + ONES)).sum())
    repeated(fn, x)
    monkeypatch.setattr(type(fn), "_prepare", None)
    weight += 1
    ONES.fill(2)
    assert fn(x) == 400_000


@pytest.mark.parametrize("way", ["helper", "view", "itself", "untraceable", "value", "default"])
def test_a_large_array_that_is_also_read_unseen(way, x, repeated):
    weight = np.ones(100_000, "f")
    head = weight[:2]

    def helper():
        return weight.max()

    def itself(x, again=True):
        return itself(x, False) + 0 * weight[0] if again else x.sum() * weight.max()

    fn = foldry.jit(
        {
            "helper": lambda x: x.sum() * helper() + 0 * weight[0],
            "view": lambda x: x.sum() * head.max() + 0 * weight[0],
            "itself": itself,
            "untraceable": lambda x: x.sum() * np.sort(weight)[-1],
            "value": lambda x: x.sum() * (1 if weight[0] == 1 else 2),
            "default": lambda x, same=weight: x.sum() * same.max() + 0 * weight[0],
        }[way]
    )
    assert repeated(fn, x) == 4
    weight += 1
    assert fn(x) == 8


def test_a_captured_array_of_a_module(x, repeated):
    weight = np.ones(4, "f")
    module = foldry.compile(foldry.trace(lambda x: (x * weight).sum(), x))
    assert repeated(module, x) == 4
    weight += 1
    assert module(x) == 8


def test_an_argument_reshaped_in_place(repeated):
    grid = np.arange(6.0).reshape(2, 3)
    assert repeated(foldry.sum, grid, axis=1).tolist() == [3, 12]
    grid.resize(3, 2)
    assert foldry.sum(grid, axis=1).tolist() == [1, 5, 9]


def test_a_function_that_looks_at_its_sizes(repeated):
    half = foldry.jit(lambda x: x[: len(x) // 2].sum() if len(x) % 2 else x.sum())
    assert [repeated(half, np.ones(n, "f")) for n in (100, 101, 103)] == [100, 50, 51]


def test_hundreds_of_arrays(repeated):
    gradients = [np.ones(40 + n % 3, "f") for n in range(300)]
    assert repeated(foldry.jit(lambda gs: gs[0].sum() + gs[-1].sum()), gradients) == 82
    assert repeated(foldry.jit(lambda gs: gs[-1].sum()), gradients * 10) == 42


def test_a_list_that_holds_itself(x, repeated):
    first = foldry.jit(lambda xs: xs[0].sum())
    xs = [x]
    repeated(first, xs)
    xs.append(xs)
    assert first(xs) == 4


def test_a_repeated_call_runs_no_python(x, repeated):
    calls, grid = [], np.ones((3, 4))
    nested = foldry.jit(lambda d, n: d["x"][0].sum() * n)
    arguments = [(foldry.mean, (grid,), {"axis": 1}), (nested, ({"x": [x]}, 2), {})]
    for fn, args, kwargs in arguments:
        repeated(fn, *args, **kwargs)
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
        fn(*args, **kwargs)
        sys.setprofile(None)
    assert {code.co_name for code in calls} <= {"holds"}


def test_calls_keep_and_leak_nothing(x, repeated):
    total = foldry.jit(lambda d, axis, s: d["x"][0].sum(axis) * s)
    watched = (x, x.dtype, None, True)
    repeated(total, {"x": [x]}, 0, s=2.0)
    gc.collect()
    counts, blocks = list(map(sys.getrefcount, watched)), sys.getallocatedblocks()
    for _ in range(2000):
        total({"x": [x]}, 0, s=2.0)
    assert all(abs(sys.getrefcount(y) - n) < 50 for y, n in zip(watched, counts, strict=True))
    assert sys.getallocatedblocks() - blocks < 200

    argument = np.ones(4, "f")
    repeated(total, {"x": [argument]}, 0, s=2.0)
    references = [weakref.ref(argument), weakref.ref(total)]
    del argument, total
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_forgetting_launches(x, repeated, monkeypatch, capsys):
    total = foldry.jit(lambda x: x.sum())
    repeated(total, x)
    monkeypatch.setenv("FOLDRY_DEBUG", "1")
    dispatch.forget_launches()
    assert total(x) == 4
    monkeypatch.undo()
    dispatch.forget_launches()
    report = capsys.readouterr().err
    assert report.startswith("foldry: <lambda>:") and "GB/s" in report and "CpuSchedule" in report


def test_it_passes_for_the_function(x, repeated):
    repeated(scaled, x)
    assert (scaled.__name__, scaled.__doc__) == ("scaled", "Its docstring.")
    assert list(inspect.signature(scaled).parameters) == ["x", "factor"]
    for fn in (scaled, foldry.sum):
        assert pickle.loads(pickle.dumps(fn)) is fn and copy.deepcopy(fn) is fn
    for fn in (foldry.jit(np.sum), Layer(1.0).apply):
        assert repeated(fn, x) == pickle.loads(pickle.dumps(fn))(x) == 4


def test_explain_runs_nothing_and_shows_the_schedule():
    text = foldry.jit(lambda x: x - x.max(1, keepdims=True)).explain(np.ones((50, 70), "f"))
    assert all(part in text for part in ("1 kernel", "max", "loops: i = 50, r = 70", "CpuSchedule"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: foldry.sum(x, axis=2), np.exceptions.AxisError, "axis 2 is out of bounds"),
        (lambda x: foldry.sum(x, axis=(0, 0)), ValueError, "axis"),
        (lambda x: foldry.sum(x, axis=1.0), TypeError, "integer"),
        (lambda x: foldry.sum(x, axes=1), TypeError, "axes"),
        (lambda x: foldry.argmax(x[:0]), ValueError, "empty|zero-size"),
        (lambda x: foldry.sum(x.astype(str)), TypeError, "add"),
        (lambda x: foldry.trace(np.sum, x.astype(object)), foldry.UnsupportedError, "type object"),
        (lambda x: foldry.jit(lambda a, b: a + b)(x, x.T), ValueError, r"\(50, ?70\).*\(70, ?50\)"),
        (lambda x: foldry.jit(lambda a: a & a)(x), TypeError, "bitwise_and"),
        (
            lambda x: foldry.jit(lambda a: np.sort(a), strict=True)(x),
            foldry.UnsupportedError,
            "test_jit.py",
        ),
        (lambda x: foldry.jit(x), TypeError, "takes a function"),
        (lambda x: foldry.jit(np.sum, target="z80"), ValueError, "unknown target 'z80'"),
        (lambda x: foldry.set_num_threads(0), ValueError, "at least 1"),
    ],
)
def test_errors_are_in_the_users_terms(call, error, message):
    with pytest.raises(error, match=message) as raised:
        call(np.ones((50, 70), "float32"))
    assert not any("tvm" in str(entry.path) for entry in raised.traceback)
