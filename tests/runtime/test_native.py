"""The native call path: what it assumes of objects, and the way round it."""

import gc
import shutil
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest

import foldry
from foldry.runtime import dispatch
from foldry.runtime.cpu import pool
from foldry.runtime.native import assembler, calls, cpython, signatures


@pytest.fixture
def misplace(monkeypatch):
    """Makes foldry wrong about where one field lies, as a new Python or NumPy would."""

    def forget():
        for cached in (
            cpython.layouts_hold,
            calls.only_result,
            foldry.runtime.arrays._host_layout,
        ):
            cached.cache_clear()

    def move(field):
        calls.pool_state()  # the routines that other tests will use are assembled first
        monkeypatch.setattr(cpython, field, getattr(cpython, field) + 1)
        forget()

    yield move
    forget()


def test_the_layouts_hold_here():
    assert cpython.layouts_hold()


@pytest.mark.parametrize(
    "field",
    [
        "PAYLOAD",
        "TYPE",
        "NDIM",
        "SHAPE",
        "DTYPE",
        "TYPE_CODE",
        "LIST_ITEMS",
        "TUPLE_ITEMS",
        "BYTES_CONTENT",
    ],
)
def test_a_field_that_has_moved_is_noticed(field, misplace):
    misplace(field)
    assert not cpython.layouts_hold()


def test_the_ctypes_way_gives_the_same(big, misplace, monkeypatch, repeated):
    def several(x, scale, shift, small, picks):
        return x.sum() * scale, (x[:600].reshape(20, 30).T + shift) * small, x[picks]

    args = big, -1.5, -3, np.float32(0.25), np.array([4, -2])
    graphs = foldry.trace(several, *args), foldry.trace(np.sum, big)
    expected = foldry.compile(graphs[0])(*args)
    misplace("NDIM")
    monkeypatch.setattr(calls, "builtin", None)
    module, total = map(foldry.compile, graphs)
    results = repeated(module, *args)
    np.testing.assert_equal(results, expected)
    assert [x.strides for x in results] == [x.strides for x in expected]
    assert repeated(total, big) * -1.5 == expected[0] and type(total(big)) is np.float32
    with pytest.raises(IndexError):
        module(*args[:-1], np.array([0, big.size]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_ctypes_way_reads_tensors(dtype, misplace, monkeypatch):
    torch = pytest.importorskip("torch")
    x = (torch.arange(240) % 3).reshape(6, 40).to(getattr(torch, dtype))
    misplace("NDIM")
    monkeypatch.setattr(calls, "builtin", None)
    for view in (x, x[1:, ::2], x[:0].clone()):
        module = foldry.compile(foldry.trace(lambda x: x.sum(1), view))
        torch.testing.assert_close(module(view), view.sum(1))


def encode(*args):
    context = signatures.Context({}, {}, print, dispatch.Dispatcher._bypass)
    return calls.builtin(signatures.ENCODE, context)(*args)


def test_a_list_that_holds_itself_is_not_encoded():
    nested = []
    for _ in range(100):
        nested = [nested]
    (endless := []).append(endless)
    assert encode([[[]]]) and encode(nested) is None and encode(endless) is None


def test_a_spelling_has_room_for_a_thousand_matrices(matrix):
    assert encode([matrix] * 1000) != encode([matrix] * 999 + [matrix.T])
    assert encode([matrix] * 1200) is None


def test_units_of_time_are_spelt_apart():
    days, seconds = (np.zeros(3, f"datetime64[{unit}]") for unit in "Ds")
    assert encode(days) == encode(days) != encode(seconds)


def test_repeated_calls_leak_no_references(matrix, repeated):
    module = foldry.compile(foldry.trace(lambda x, scale: x.sum() * scale, matrix, 2.0))
    repeated(module, matrix, 2.0)
    (family,) = module._shortcuts._families.values()
    watched = [matrix, family, *family.entries.values()]
    gc.collect()
    before = list(map(sys.getrefcount, watched))
    for _ in range(50):
        module(matrix, 2.0)
    assert list(map(sys.getrefcount, watched)) == before


def test_six_threads_call_while_another_replaces_their_launch(python):
    """Without the GIL, a borrowed entry would be freed in the middle of a call."""
    script = """
        import concurrent.futures, functools, threading
        x, done = np.ones(40, "float32"), threading.Event()
        module = foldry.compile(foldry.trace(lambda x, scale: x.sum() * scale, x, 2.0))

        assert module(x, 2.0) == module(x, 2.0)
        families = module._shortcuts._families
        ((spelling, family),) = families.items()
        ((bits, entry),) = family.entries.items()

        def replace():
            while not done.is_set():
                fresh = entry._replace(call=functools.partial(entry.call))
                families[spelling] = family._replace(entries={bits: fresh})

        def work(scale):
            return all(module(x, scale) == 40 * scale for _ in range(50_000))

        threading.Thread(target=replace, daemon=True).start()
        with concurrent.futures.ThreadPoolExecutor(6) as executor:
            print(all(executor.map(work, map(float, range(6)))))
        done.set()
    """
    assert python(script) == "True"


def test_the_pool_on_aarch64(tmp_path):
    """Workers round as their caller does, and a large frame does not land on a small stack."""
    if not all(map(shutil.which, ["aarch64-linux-gnu-gcc", "qemu-aarch64"])):
        pytest.skip("needs a cross compiler and qemu")
    module = assembler.new_module("aarch64-unknown-linux-gnu")
    pool.define(module)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(module.triple).create_target_machine(
        opt=1, reloc="pic", codemodel="small"
    )
    (tmp_path / "pool.o").write_bytes(machine.emit_object(llvm.parse_assembly(str(module))))
    sources = [Path(__file__).with_name("pool_user.c"), "pool.o"]
    link = ["aarch64-linux-gnu-gcc", *sources, "-static", "-pthread", "-lm", "-ouser"]
    subprocess.run(link, cwd=tmp_path, check=True)
    output = subprocess.check_output(["qemu-aarch64", tmp_path / "user"], text=True, timeout=60)
    assert output.split() == ["nearest"] * 3 + ["upward"] * 3 + ["nearest"] * 3
