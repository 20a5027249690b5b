"""Functions that change their surroundings, and that tracing runs more than once for a call."""

import queue
import threading
import types
from collections import deque

import numpy as np
import pytest

import foldry

STEPS = 0


def counts_in_a_global(state, x):
    global STEPS
    STEPS += 1
    return x.sum() * STEPS


def counts_in_an_attribute(state, x):
    state.steps += 1
    return x.sum() * state.steps


def counts_in_its_class(state, x):
    type(state).steps += 1
    return x.sum() * state.steps


def counts_in_a_dict(state, x):
    state.table["steps"] += 1
    return x.sum() * state.table["steps"]


def takes_from_a_queue(state, x):
    return x.sum() * state.queue.popleft()


def empties_a_buffer(state, x):
    total = x.sum() * state.buffer.sum()
    state.buffer[:] = 0
    return total


def scales_a_buffer(state, x):
    np.multiply(state.buffer, 2, out=state.buffer)
    return x.sum() * state.buffer.sum()


def counts_beside_a_generator(state, x):
    state.steps += 1
    return x.sum() * state.steps * (state.rng.random() < 2)


def new_state():
    class State:
        steps = 0

        def __init__(self):
            self.table, self.queue, self.buffer = {"steps": 0}, deque(range(1, 9)), np.ones(3)
            self.rng = np.random.default_rng(0)

    return State()


@pytest.fixture(params=[1, 2], ids=["alone", "beside-a-thread"])
def threads(request, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: request.param)
    return request.param


# Each needs what a first run is not told: a size, a number's value, or the stand-ins.
ENDINGS = [lambda y, x, n: y / len(x), lambda y, x, n: y * len(range(n)), lambda y, x, n: float(y)]


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(
    "step",
    [
        counts_in_a_global,
        counts_in_an_attribute,
        counts_in_its_class,
        counts_in_a_dict,
        takes_from_a_queue,
        empties_a_buffer,
        scales_a_buffer,
        counts_beside_a_generator,
    ],
)
def test_a_call_takes_effect_once(monkeypatch, step, ending, threads):
    def results(wrap):
        monkeypatch.setitem(globals(), "STEPS", 0)
        state, fn = new_state(), wrap(lambda state, x, n: ending(step(state, x), x, n))
        return [fn(state, np.ones(100), 2) for _ in range(3)]

    if threads > 1 and step is scales_a_buffer:  # it writes through `out=`, not by name
        with pytest.raises(foldry.UnsupportedError, match="a thread or an alias"):
            results(foldry.jit)
    else:
        assert results(foldry.jit) == results(lambda fn: fn)


def test_trace_takes_effect_once(run):
    steps = 0

    def fn(x):
        nonlocal steps
        steps += 1
        return float(x.sum() * steps)

    assert run(foldry.trace(fn, np.ones(3)), np.ones(3)) == 3


def test_a_reset_is_not_skipped_when_the_state_comes_again():
    state = types.SimpleNamespace(carry=0)

    @foldry.jit
    def flush(x):
        total, state.carry = x.sum() + state.carry, 0
        return total

    for _ in range(4):
        state.carry = 5
        assert (flush(np.ones(3)), state.carry) == (8, 0)


def test_a_setting_that_is_put_back_stays_put_back(threads):
    state = types.SimpleNamespace(gain=1, stack=[1])

    def fn(x):
        state.gain += 1
        state.stack.append(3)
        y = x.sum() * state.gain * sum(state.stack) / len(x)
        state.gain -= 1
        state.stack.pop()
        return y

    assert (foldry.jit(fn)(np.ones(100)), state.gain) == (8, 1)


def test_a_reset_through_an_alias_is_taken_back_or_refused(threads):
    buffer = np.ones(3)

    @foldry.jit
    def fn(x):
        y, alias = x * buffer.sum(), buffer
        alias[:] = 0
        return y.sum() / len(x)

    if threads == 1:
        assert fn(np.ones(100)) == 3
    else:
        with pytest.raises(foldry.UnsupportedError, match="a thread or an alias"):
            fn(np.ones(100))


def test_what_another_thread_writes_is_never_taken_back():
    state = types.SimpleNamespace(gain=1, samples=[1])
    requests, replies = queue.SimpleQueue(), queue.SimpleQueue()

    def produce():
        while requests.get():
            state.gain += 1
            state.samples.append(state.gain)
            replies.put(None)

    def fn(x):
        requests.put(True)
        replies.get(timeout=30)
        y = x * state.gain
        y[0] = sum(state.samples)
        return y.sum() / len(x)

    thread = threading.Thread(target=produce, daemon=True)
    thread.start()
    with pytest.raises(foldry.UnsupportedError, match="a thread or an alias"):
        foldry.jit(fn)(np.ones(100))
    requests.put(False)
    thread.join()
    assert (state.gain, state.samples) == (2, [1, 2])


@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_buffer_that_kernels_read_is_not_reset(size, ending):
    buffer = np.ones(size)

    def fn(x, n):
        y = (x.sum() * buffer[1:] + np.zeros(1)).sum()
        buffer[:] = 0  # a second run would see no change
        return ending(y, x, n)

    with pytest.raises(foldry.UnsupportedError, match="changing a NumPy array"):
        foldry.jit(fn)(np.ones(100), 2)


class OnDevice:
    """As CuPy's array: it computes, but does not convert to NumPy's."""

    __cuda_array_interface__ = __array_ufunc__ = None

    def __init__(self, values):
        self.values, self.shape, self.dtype = values, values.shape, values.dtype

    def __setitem__(self, key, value):
        self.values[key] = value

    def __eq__(self, other):
        return self.values == other.values

    def __ne__(self, other):
        return self.values != other.values

    def copy(self):
        return OnDevice(self.values.copy())


class Converted:
    """As a dataset in a file, which is read anew whenever it is asked for."""

    def __init__(self, values):
        self.values, self.shape, self.dtype = values, values.shape, values.dtype

    __setitem__ = OnDevice.__setitem__

    def __array__(self, dtype=None, copy=None):
        return self.values.copy()


def inference_tensor(values):
    torch = pytest.importorskip("torch")
    with torch.inference_mode():
        return torch.tensor(values)


@pytest.mark.parametrize("make", [OnDevice, Converted, inference_tensor])
def test_no_kind_of_captured_array_may_change(make):
    weight = make(np.array([1, np.nan]))
    assert foldry.trace(lambda x: x * weight, np.ones(2)).captured[0] is weight

    def fn(x):
        y = x * weight
        (weight.numpy() if make is inference_tensor else weight)[0] = 2
        return y

    with pytest.raises(foldry.UnsupportedError, match="changing a NumPy array"):
        foldry.trace(fn, np.ones(2))
