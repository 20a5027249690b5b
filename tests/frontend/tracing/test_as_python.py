"""Values, branches, exceptions, effects and writes are Python's, on small arrays and large."""

import collections
import contextlib
import copy
import hashlib
import json
import pickle
import signal
import subprocess
import sys
import traceback
import types
import warnings

import numpy as np
import pytest
import scipy.stats

import foldry
from foldry import Module

CASES = {}


def case(fn):
    CASES[fn.__name__] = fn
    return fn


class Anything(metaclass=type("Lenient", (type,), {"__instancecheck__": lambda *_: True})):
    pass


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, dict):
        got, want = list(got.items()), list(want.items())
    if isinstance(want, tuple | list):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif isinstance(want, np.ndarray | np.generic | float):
        np.testing.assert_allclose(got, want, 1e-9, 1e-9, strict=True)
    else:
        assert got == want


@case
def updates_a_dict(x, state):
    state["mean"] = state["mean"] / 2 + x.mean() / 2
    return x - state["mean"]


@case
def updates_its_argument(x, state):
    before = x * 2 + 1
    x -= x.mean() / 2
    return before, x * 2, x


@case
def catches_a_refusal(x, state):
    try:
        return np.median(x)
    except Exception:
        return x.mean()


@case
def catches_errors(x, state):
    errors, y = [], x * 2 + 1
    for attempt in (lambda: 1 / state["mean"], lambda: x + np.ones(2)):
        try:
            attempt()
        except (ZeroDivisionError, ValueError) as error:
            errors.append(str(error))
    try:
        y[np.array([len(x)])]
    except IndexError as error:
        errors.append(str(error))
    with contextlib.suppress(ValueError):
        errors.append(np.nanargmax(y * np.nan))
    return errors


@case
def asks_about_types(x, state):
    y = np.exp(x) + 1
    total = y.sum()
    kinds = type(x), type(y), type(total), type(state["mean"]), type(float(total))
    return kinds, hasattr(state["mean"], "__len__"), hasattr(total, "__len__"), y.shape


@case
def gives_python_numbers(x, state):
    return float(x.mean()), int(x.argmax()), np.allclose(x, x), len(x[x > 1]), x.max().item()


@case
def gives_the_winners_type(x, state):
    return max(x.min(), 2), max(x.max(), 2), np.where(x.max() > 0, 1.0, 2.0)


@case
def uses_builtins_on_arrays(x, state):
    holed = np.where(x == 1, np.nan, x)
    sums = sum(x[x > 1]), sum(x[x > 99]), sum(x > 1), sum(x.astype("int8")[:90])
    return max(abs(x - 3)), min(holed), min(holed[1:]), sums


@case
def compares_identities(x, state):
    y = x * 2 + 1
    state["y"] = y
    z = x * 3 + 1
    return state["y"] is y, np.asarray(z) is z, z.real is z, np.array(z) is z, z is y


@case
def hands_an_array_to_c(x, state):
    y = x * 2 + 1
    text = json.dumps({"mean": (x * 3).mean()}) + f"{(x * x).max():.1f}"
    return hashlib.sha1(y).hexdigest(), memoryview(x * 3 + 1).nbytes, text, pickle.dumps(y + 1)[:20]


@case
def writes_through_an_alias(x, state):
    y = x * 2 + 1
    state["alias"][:] = 0
    return y.sum()


@case
def writes_through_what_asarray_gave(x, state):
    y = x * 2 + 1
    z = np.exp(y) + 1
    np.asarray(y).flat[0] = 5
    return y, z


@case
def reuses_a_buffer_in_a_generator(x, state):
    def batches():
        buffer = np.empty_like(x)
        for step in range(3):
            buffer[:] = step
            yield buffer

    total = 0
    for batch in batches():
        total = total + (batch * x).sum()
    return total


@case
def writes_in_a_property(x, state):
    class Draining:
        @property
        def level(self):
            x.fill(0)
            return 1

    item = Draining()
    return (x * 2 + 1) * item.level


@case
def writes_through_views(x, state):
    y = x * 2 + 1
    flat, part, before = y.reshape(-1), y[1:], y * y
    part += 1
    flat[0] = 7
    y *= 2
    return y, part, before, np.shares_memory(y, part)


@case
def updates_an_intermediate(x, state):
    y = same = x * 2 + 1
    before = y * y
    y[y > 4] = 0
    np.exp(y, out=y)
    y /= y.sum()
    return same, before, y is same


@case
def returns_views(x, state):
    return x, x[::2], x.reshape(1, -1).T


@case
def collects_in_a_list(x, state):
    parts = []
    parts.append(x * 2 + 1)
    state["parts"] = parts
    parts.append(x * 3 + 1)
    for part in parts[:1]:
        parts.append(part - 1)
    return [type(part) for part in state["parts"]], np.stack(parts).sum(0)


@case
def keeps_layouts(x, state):
    grid = x.reshape(3, -1).T
    turned, dense = np.asfortranarray(x.reshape(3, -1) * 2 + 1), (grid * 2 + 1).copy()
    return turned.flags.f_contiguous, dense.flags.c_contiguous, (grid * 2 + 1).ravel(order="K")


@case
def draws_numbers(x, state):
    return (x + state["rng"].random(len(x))).sum()


@case
def loops_over_elements(x, state):
    y, best = x * 2 + 1, 0
    for step in range(60_000):
        best = max(best, y[step % 3])
    return best, y.sum()


@case
def catches_floating_point_errors(x, state):
    y = 1 / (x - 1) + 1
    with np.errstate(all="raise"), contextlib.suppress(FloatingPointError):
        np.log(x - 1).sum()
        return None
    return y


@case
def catches_warnings(x, state):
    with warnings.catch_warnings(action="error"), contextlib.suppress(RuntimeWarning):
        return np.log(x - 1).sum()


@case
def updates_an_array_without_axes(x, state):
    total = same = np.asarray((x * x).sum())
    total += x.max()
    return same


@case
def treats_arrays_as_ducks(x, state):
    return getattr(x * 2, "dims", None), [1, 2] * x.argmax(), (1,) * (x * x).argmax()


@case
def makes_an_array_like_a_transpose(x, state):
    return (np.zeros_like(x.reshape(3, -1).T * 2) + 1).ravel(order="K").sum(), x[:0].size


@case
def writes_in_other_ways(x, state):
    records = x.view([("value", "f8")])
    record, first = records[0], x * 2 + 1
    record["value"] = 5
    second = x * 2 + 1
    x.__setitem__(1, 7)
    return first, second


@case
def looks_at_its_frame(x, state):
    y = x * 2 + 1
    return locals()["y"].sum() + eval("y.max()") + y[0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", CASES)
def test_three_calls(name, x):
    def outcomes(fn):
        given = x.copy()
        state = {"mean": 0, "alias": given, "rng": np.random.default_rng(0)}
        for _ in range(3):
            result = fn(given, state)
            shares = [np.shares_memory(y, given) for y in result] if name == "returns_views" else []
            kept = {key: value for key, value in state.items() if key != "rng"}
            yield copy.deepcopy([result, shares, given, kept, state["rng"].random()])

    assert_same(list(outcomes(foldry.jit(CASES[name]))), list(outcomes(CASES[name])))


@pytest.mark.parametrize(
    ("fn", "arguments"),
    [
        (lambda x, d: [x * k for k in d], [{1: 0}, {1.0: 0}, {True: 0}]),
        (lambda x, n: x * (list(map(type, [n])) == [float]), [2.0, 2]),
        (lambda x, item: x * all(map(callable, [item])), [sys, json.dumps]),
        (lambda x, kind: x * isinstance(x, kind), [Anything, dict]),
        (lambda x, y: (y.copy(), y.astype("f")), [np.array(2.0), np.float64(2)]),
        (lambda x, n: x * hasattr(n, "sum") * getattr(n, "ndim", 3), [2.0, np.float64(2)]),
    ],
)
def test_arguments_that_only_python_tells_apart(fn, arguments):
    fused, x = foldry.jit(fn), np.arange(3)
    for argument in arguments * 3:
        assert_same(fused(x, argument), fn(x, argument))


def test_a_file_that_is_saved_over_a_map_of_it(x, tmp_path):
    @foldry.jit
    def fn(path):
        y = np.load(path, mmap_mode="r") * 2 + 1
        np.save(path, np.zeros(1))
        return y

    np.save(tmp_path / "x.npy", x)
    assert_same(fn(str(tmp_path / "x.npy")), x * 2 + 1)


def test_a_timeout_during_the_first_call_is_not_swallowed(x, monkeypatch):
    def expire(number, frame):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, expire)
    monkeypatch.setattr(Module, "bind", lambda *_: signal.raise_signal(signal.SIGUSR1))
    try:
        with pytest.raises(TimeoutError):
            foldry.jit(lambda x: x.sum())(x)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_an_unused_value_still_raises(x):
    fn = foldry.jit(lambda x, ids: x.mean() * len(x[ids]))
    assert [fn(x, np.array([0, 1])) for _ in range(3)] == [8] * 3
    with pytest.raises(IndexError):
        fn(x, np.array([0, len(x)]))


def test_identity_among_arguments(x):
    fn = foldry.jit(lambda a, b, p: a.mean() + (a is b) + 10 * (p is np.inf))
    for _ in range(3):
        assert [fn(x, x, np.inf), fn(x, x.copy(), np.inf), fn(x, x, float("inf"))] == [15, 14, 5]


@pytest.mark.parametrize("strict", [False, True])
def test_python_numbers_raise_as_pythons(x, strict):
    fn = foldry.jit(lambda x, n, t: x.mean() * (1 / (n - 0.5)) * 10.0**t, strict=strict)
    assert [fn(x, n, 1) for n in (1.0, 1.5, 2.5)] == [80, 40, 20]
    assert fn.plans == 1
    with pytest.raises(ZeroDivisionError):
        fn(x, 0.5, 1)
    with pytest.raises(OverflowError):
        fn(x, 1.0, 400)
    assert foldry.jit(lambda x, n: x.mean() * n**0.5)(x, -4.0) == pytest.approx(8j)


def test_a_callers_errstate(x):
    fn = foldry.jit(lambda x: (1 / (x - 1)).max())
    assert [fn(x) for _ in range(3)] == [np.inf] * 3
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        fn(x)
    assert fn(x) == np.inf
    assert "every call" not in fn.explain(x)


def test_output_happens_once_a_call(x, capsys):
    fn = foldry.jit(lambda x: print(len(x) > 0, float(x.mean())))
    for _ in range(3):
        fn(x)
    assert capsys.readouterr().out == "True 4.0\n" * 3


def test_warnings_and_tracebacks_name_the_users_line(x):
    def fn(x):
        y = x * 2 + 1
        warnings.warn("careful", stacklevel=1)
        return y + np.ones(2)

    with pytest.warns(match="careful") as caught, pytest.raises(ValueError) as raised:
        foldry.jit(fn)(x)
    assert (caught[0].filename, caught[0].lineno) == (__file__, fn.__code__.co_firstlineno + 2)
    assert traceback.extract_tb(raised.tb)[-1].line == "return y + np.ones(2)"
    assert raised.value.__context__ is None


def test_containers_of_the_users_own(x):
    class Counting(dict):
        def total(self):
            return sum(self.values())

    fn = foldry.jit(lambda x, d: x.mean() * d.total())
    assert [fn(x, Counting(a=2)) for _ in range(3)] == [8] * 3
    table = collections.defaultdict(float)
    assert foldry.jit(lambda x, d: x.mean() + d["new"])(x, table) == 4
    assert table == {"new": 0}


def test_arrays_with_their_own_methods():
    class Flagged(np.ndarray):
        def mean(self, *args, **kwargs):
            return np.asarray(self)[self >= 0].mean()

    fn = foldry.jit(lambda x: x.mean())
    assert [fn(np.array([2.0, -999, 4]).view(Flagged)) for _ in range(3)] == [3] * 3
    xarray = pytest.importorskip("xarray")
    assert float(fn(xarray.DataArray([1, np.nan, 3, 4]).chunk())) == pytest.approx(8 / 3)


def test_a_result_object_of_a_library(x):
    y = x + np.random.default_rng(0).random(len(x))
    got, want = foldry.jit(scipy.stats.pearsonr)(x, y), scipy.stats.pearsonr(x, y)
    assert type(got) is type(want)
    assert got.statistic == pytest.approx(want.statistic)


def test_noise_from_torch(x):
    torch = pytest.importorskip("torch")
    fn = foldry.jit(lambda x: x[:3] + torch.randn(3).numpy())
    assert len({fn(x).tobytes() for _ in range(4)}) == 4


def test_tensors_in_an_open_function(x):
    torch = pytest.importorskip("torch")

    def fn(x, state):
        state["sum"] = (x * x).sum()
        return np.sort(x * 2)[::-1], state["weight"]

    tensor, state = torch.from_numpy(x), {"weight": torch.ones(2)}
    ordered, weight = foldry.jit(fn)(tensor, state)
    assert torch.equal(ordered, (tensor * 2).sort(descending=True).values)
    assert weight is state["weight"] and torch.equal(state["sum"], (tensor * tensor).sum())
    own = tensor.clone()
    foldry.jit(fn)(own, state)
    assert own.resize_(len(x) + 100).shape == (len(x) + 100,)


def test_torchs_own_functions_and_methods_on_a_tensor(x):
    torch = pytest.importorskip("torch")

    def fn(x):
        return torch.cat([torch.softmax(x * 2 + 1, 0), x.sigmoid()]).sum() + (x * x).sum()

    torch.testing.assert_close(foldry.jit(fn)(torch.from_numpy(x)), fn(torch.from_numpy(x)))


@pytest.mark.parametrize("name", ["sum", "closed", "open"])
def test_a_first_call_inside_torch_compile(name):
    pytest.importorskip("torch")
    script = f"""if True:
        import foldry, numpy as np, torch
        ways = dict(sum=foldry.sum, closed=foldry.jit(lambda x: x.sum()))
        fn = ways.get({name!r}, foldry.jit(lambda x: np.sort(x).sum()))
        model = torch.compile(lambda x: fn(x + 1) * 2, backend="eager")
        print(*[model(torch.ones(size)).item() for size in (3, 3, 3, 4)])
    """
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=200
    )
    assert done.stdout.split() == ["12.0", "12.0", "12.0", "16.0"], done.stderr


def test_super_and_class_cells(x):
    class Base:
        def apply(self, x):
            return x * 2 + 1

    class Derived(Base):
        __gain = 3

        def apply(self, x):
            return super().apply(x).mean() * self.__gain

    assert foldry.jit(Derived().apply)(x) == 27


def test_a_state_object_has_real_values(x):
    state = types.SimpleNamespace()

    @foldry.jit
    def fit(x):
        state.centred = x - x.mean()

    fit(x)
    assert_same(state.centred, x - 4)
