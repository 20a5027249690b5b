"""However what a function reads is changed, its next result is not stale."""

import builtins
import collections
import contextvars
import dataclasses
import enum
import functools
import gc
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import foldry

WAYS, CLOSED = {}, set()


def way(make):
    """`make` gives a function that reads a number, and one that sets it."""
    WAYS[make.__name__] = make
    return make


def closed(make):
    CLOSED.add(make.__name__)
    return way(make)


@closed
def a_global():
    names = {}
    exec("def read(): return scale", names)
    return names["read"], functools.partial(names.__setitem__, "scale")


@closed
def a_cell():
    scale = 0

    def write(value):
        nonlocal scale
        scale = value

    return lambda: scale, write


@closed
def a_default():
    def read(scale=0):
        return scale

    return read, lambda value: setattr(read, "__defaults__", (value,))


@closed
def a_keyword_default():
    def read(*, scale=0):
        return scale

    return read, functools.partial(read.__kwdefaults__.__setitem__, "scale")


@closed
def replaced_code():
    def read():
        return 0

    return read, lambda value: setattr(read, "__code__", eval(f"lambda: {value}").__code__)


@closed
def a_shadowed_builtin():
    names = {"__builtins__": builtins}
    exec("def read(): return abs(-2.0)", names)
    return names["read"], lambda value: value == 2 or names.update(abs=eval(f"lambda _: {value}"))


@closed
def a_module():
    module = types.ModuleType("settings")
    return lambda: module.scale, functools.partial(setattr, module, "scale")


@closed
def a_subclass_over_its_base():
    class Base:
        scale = 2.0

    class Derived(Base):
        pass

    item = Derived()
    return lambda: item.scale, lambda value: value == 2 or setattr(Derived, "scale", value)


@closed
def a_new_class():
    item = type("First", (), {})()
    return lambda: item.scale, lambda v: setattr(item, "__class__", type("New", (), {"scale": v}))


@closed
def a_slot_behind_a_property():
    @dataclasses.dataclass(slots=True)
    class Item:
        half: float

        @property
        def scale(self):
            return self.half * 2

    item = Item(0)
    return lambda: item.scale, lambda value: setattr(item, "half", value / 2)


@closed
def an_attribute_that_appears():
    item = types.SimpleNamespace()
    return lambda: getattr(item, "scale", 2), lambda v: v == 2 or setattr(item, "scale", v)


@closed
def nested_containers():
    table = {"rows": [(0, [0])]}
    return lambda: table["rows"][0][1][-1], table["rows"][0][1].append


@closed
def an_element_of_an_array():
    table = [np.zeros(100_000)]
    return lambda: sum(reversed(table)).max(), functools.partial(table[0].__setitem__, 77)


@closed
def a_partial():
    read = functools.partial(lambda scale: scale, scale=0)
    return read, functools.partial(read.keywords.__setitem__, "scale")


@closed
def an_enum():
    Scale = enum.Enum("Scale", "TWO THREE FIVE")
    item = types.SimpleNamespace()
    return (
        lambda: 2 if item.mode is Scale.TWO else 3 if item.mode == Scale.THREE else 5,
        lambda value: setattr(item, "mode", Scale(value // 2 + (value > 2))),
    )


@way
def a_context_variable():
    variable = contextvars.ContextVar("scale")
    return variable.get, variable.set


@way
def a_cached_getter():
    box = []
    read = functools.cache(lambda: box[-1])
    return read, lambda value: (box.append(value), read.cache_clear())


@way
def a_dynamic_attribute():
    box = []
    item = type("Item", (), {"__getattr__": lambda self, name: box[-1]})()
    return lambda: item.scale, box.append


@way
def the_environment():
    name = "FOLDRY_TEST_SCALE"
    return lambda: float(os.environ[name]), lambda value: os.environ.update({name: str(value)})


@way
def a_deque():
    box = collections.deque()
    return lambda: box[-1], box.append


@way
def a_buffer():
    box = bytearray(1)
    return lambda: np.frombuffer(box, "u1")[0], lambda value: box.__setitem__(0, int(value))


@way
def a_sorted_array():
    table = np.zeros(100_000)
    return lambda: np.sort(table)[-1], table.fill


@way
def an_import():
    module = sys.modules["foldry_test_settings"] = types.ModuleType("foldry_test_settings")

    def read():
        from foldry_test_settings import scale

        return scale

    return read, functools.partial(setattr, module, "scale")


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", WAYS)
def test_the_new_value_is_used(name, strict, x):
    read, write = WAYS[name]()
    fn = foldry.jit(lambda x: (x * read()).mean(), strict=strict)
    for value in (2.0, 3.0, 5.0):
        write(value)
        assert [fn(x) for _ in range(3)] == [4 * value] * 3
    assert ("is run on every call" in fn.explain(x)) == (name not in CLOSED)


def test_each_thread_has_its_own_scale(x):
    local, results = threading.local(), []
    fn = foldry.jit(lambda x: x.mean() * local.scale)

    def work(scale):
        local.scale = scale
        results.extend(fn(x) for _ in range(3))

    for scale in (1, 2):
        (thread := threading.Thread(target=work, args=(scale,))).start()
        thread.join()
    assert results == [4, 4, 4, 8, 8, 8]


def test_values_that_keep_changing_are_not_traced_for_ever(x):
    state = types.SimpleNamespace()
    fn = foldry.jit(lambda x: x.mean() * state.step)
    for state.step in map(float, range(100)):
        assert fn(x) == 4 * state.step
    assert fn.plans < 20


def test_a_rebound_array_is_freed_and_costs_no_trace():
    weights = np.ones(1)
    fn, references = foldry.jit(lambda x: x.sum() * weights.sum()), []
    for size in range(1, 21):
        weights = np.full(100, float(size))
        references.append(weakref.ref(weights))
        assert [fn(np.ones(size)) for _ in range(3)] == [100 * size**2] * 3
    assert [reference() is None for reference in references] == [True] * 19 + [False]
    plans, weights = fn.plans, np.zeros(100)
    assert (fn(np.ones(20)), fn.plans) == (0, plans)


@pytest.mark.parametrize("name", ["closed", "open"])
def test_self_is_not_kept_alive(name, x):
    class Model:
        def __init__(self, gain):
            self.gain = np.full_like(x, gain)

        @foldry.jit
        def closed(self, x):
            return (x * self.gain).mean()

        @foldry.jit
        def open(self, x):
            self.mean = (x * self.gain).mean()
            return self.mean

    for gain in range(5):  # a new one may get the address of the last
        model = Model(gain)
        assert [getattr(model, name)(x) for _ in range(3)] == [4 * gain] * 3
        references = weakref.ref(model), weakref.ref(model.gain)
        del model
        gc.collect()
        assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("fn", [lambda m, x: (x * m.w).sum(), lambda m, x: np.sort(x * m.w + 1)])
@pytest.mark.parametrize("kind", [types.SimpleNamespace, dataclasses.make_dataclass("Model", "w")])
def test_arguments_are_freed_without_a_collection(fn, kind, x):
    fused, arguments = foldry.jit(fn), [kind(w=x.copy()), x.copy()]
    references = weakref.ref(arguments[0].w), weakref.ref(arguments[1])
    fused(kind(w=x), x)  # since compiling makes garbage of its own
    gc.disable()
    try:
        for _ in range(3):
            fused(*arguments)
        arguments.clear()
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
