"""Where CPython and NumPy keep things, for native routines that are given their objects.

Offsets are in words from the start of an object. They follow object.h, tupleobject.h,
bytesobject.h, floatobject.h, and NumPy's ndarraytypes.h and arrayscalars.h. Neither
project promises all of them, so nothing may use them unless `layouts_hold()`.
"""

import ctypes
import functools
import importlib
import sys
from collections.abc import Iterator

import numpy as np

from foldry.runtime.native.assembler import Routine, Word

# An array's data pointer, a float's or a NumPy scalar's value, and a container's length.
PAYLOAD = object.__basicsize__ // 8
TYPE = PAYLOAD - 1
NDIM, SHAPE, STRIDES, _, DTYPE = range(PAYLOAD + 1, PAYLOAD + 6)
TYPE_CODE = PAYLOAD + 1  # of a dtype: its kind, letter, byte order and number, in one word
LIST_ITEMS = PAYLOAD + 1
# These two are in bytes. The size of bytes counts a final zero.
TUPLE_ITEMS, BYTES_CONTENT = tuple.__basicsize__, bytes.__basicsize__ - 1

METH_FASTCALL, METH_KEYWORDS = 0x80, 0x2
LONG_SUBCLASS, LIST_SUBCLASS, TUPLE_SUBCLASS, DICT_SUBCLASS = 1 << 24, 1 << 25, 1 << 26, 1 << 29

# Places in the table of NumPy's C interface (__multiarray_api.h), which its ABI fixes.
_ABI_VERSION, _ARRAY_TYPE, ARRAY_RETURN, NEW_FROM_DESCR, SET_BASE = 0, 2, 76, 94, 282
_NUMPY_2_ABI = 0x02000000
WRITEABLE = 0x400


def assumptions() -> tuple[object, ...]:
    """All that makes the native routines differ from one interpreter to another."""
    offsets = (PAYLOAD, TYPE, NDIM, SHAPE, STRIDES, DTYPE, TYPE_CODE)
    return sys.version_info[:2], *offsets, LIST_ITEMS, TUPLE_ITEMS, BYTES_CONTENT


@functools.cache
def numpy_table() -> int:
    """The address of that table, found as `import_array` finds it."""
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None))


@functools.cache
def layouts_hold() -> bool:
    """Whether sample objects have everything where the native routines would look for it."""
    try:
        return sys.implementation.name == "cpython" and all(_checks())
    except (AttributeError, ImportError):  # NumPy has moved its table
        return False


def _checks() -> Iterator[bool]:
    """In an order in which no pointer is followed before the fields around it have proved right."""

    def word(address: int, index: int = 0) -> int:
        return ctypes.c_int64.from_address(address + 8 * index).value

    def holds(address: int, content: bytes) -> bool:
        return ctypes.string_at(address, len(content)) == content

    x = np.empty((3, 5, 7), np.float32)[1:, ::2]
    pair, items, text = (x, None), [None, x, x], b"sample"
    yield all(word(id(each), TYPE) == id(type(each)) for each in (x, pair, items, text, 1.5))
    yield all(word(id(each), PAYLOAD) == len(each) for each in (pair, items, text))
    yield word(id(pair) + TUPLE_ITEMS) == id(x) and holds(id(text) + BYTES_CONTENT, text)
    yield word(id(items), LIST_ITEMS + 1) == len(items)  # its capacity follows the pointer
    yield word(word(id(items), LIST_ITEMS), 1) == id(x)
    flags = {int: LONG_SUBCLASS, list: LIST_SUBCLASS, tuple: TUPLE_SUBCLASS, dict: DICT_SUBCLASS}
    yield all(kind.__flags__ & sum(flags.values()) == flag for kind, flag in flags.items())
    numbers = (1.5, np.float64(2.5), np.float16(3.5), np.int8(7))
    yield all(holds(id(n) + 8 * PAYLOAD, np.asarray(n).tobytes()) for n in numbers)

    yield word(id(x), PAYLOAD) == x.ctypes.data and word(id(x), DTYPE) == id(x.dtype)
    yield holds(id(x) + 8 * NDIM, np.intc(x.ndim).tobytes())
    yield holds(word(id(x), SHAPE), np.array(x.shape).tobytes())
    yield holds(word(id(x), STRIDES), np.array(x.strides).tobytes())
    yield holds(id(x.dtype) + 8 * TYPE_CODE, b"ff=")
    yield holds(id(x.dtype) + 8 * TYPE_CODE + 4, np.intc(x.dtype.num).tobytes())
    yield word(numpy_table(), _ARRAY_TYPE) == id(np.ndarray)
    yield ctypes.PYFUNCTYPE(ctypes.c_uint)(word(numpy_table(), _ABI_VERSION))() == _NUMPY_2_ABI


def length(container: Word) -> Word:
    """Of a tuple, a list or bytes."""
    return container[PAYLOAD]


def tuple_items(x: Word) -> Word:
    return x + TUPLE_ITEMS


def list_items(x: Word) -> Word:
    return x[LIST_ITEMS]


def bytes_content(x: Word) -> Word:
    return x + BYTES_CONTENT


def dict_item(f: Routine, table: Word, key: Word) -> Word:
    """A new reference, or NULL. Without the GIL, another thread could free a borrowed one."""
    if sys.version_info >= (3, 13):
        found = f.stack(1)
        f.call("PyDict_GetItemRef", table, key, found)
        return found[0]
    borrowed = f.call("PyDict_GetItem", table, key)
    f.call("Py_IncRef", borrowed)
    return borrowed


def store_bits(f: Routine, x: Word, place: Word) -> None:
    """Write down the address of an array's data, or the bits of a number."""
    place[0] = x[PAYLOAD]
    with f.when(f.call("PyType_GetFlags", x[TYPE]) & LONG_SUBCLASS):
        place[0] = f.call("PyLong_AsUnsignedLongLongMask", x)
