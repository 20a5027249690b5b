"""Where CPython and NumPy keep things, for native routines that are given their objects.

Offsets are in words from the start of an object. They follow object.h, tupleobject.h,
bytesobject.h, floatobject.h, and NumPy's ndarraytypes.h and arrayscalars.h.
"""

import ctypes
import importlib

from foldry.runtime.assembler import Routine, Word

# An array's data pointer, a float's or a NumPy scalar's value, and a container's length.
PAYLOAD = object.__basicsize__ // 8
TYPE = PAYLOAD - 1
NDIM, SHAPE, STRIDES, _, DTYPE = range(PAYLOAD + 1, PAYLOAD + 6)
TYPE_CODE = PAYLOAD + 1  # of a dtype: its kind, letter, byte order and number, in one word

METH_FASTCALL, METH_KEYWORDS = 0x80, 0x2
LONG_SUBCLASS, LIST_SUBCLASS, TUPLE_SUBCLASS, DICT_SUBCLASS = 1 << 24, 1 << 25, 1 << 26, 1 << 29

# Places in the table of NumPy's C interface (__multiarray_api.h), which its ABI fixes.
ARRAY_RETURN, NEW_FROM_DESCR = 76, 94

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API  # as import_array
NUMPY_TABLE: int = _capsule_pointer(_capsule, None)


def length(container: Word) -> Word:
    """Of a tuple, a list or bytes."""
    return container[PAYLOAD]


def tuple_items(x: Word) -> Word:
    return x + tuple.__basicsize__


def list_items(x: Word) -> Word:
    return x[PAYLOAD + 1]


def bytes_content(x: Word) -> Word:
    return x + (bytes.__basicsize__ - 1)  # that size counts a final zero byte


def store_bits(f: Routine, x: Word, place: Word) -> None:
    """Write down the address of an array's data, or the bits of a number."""
    place[0] = x[PAYLOAD]
    with f.when(f.call("PyType_GetFlags", x[TYPE]) & LONG_SUBCLASS):
        place[0] = f.call("PyLong_AsUnsignedLongLongMask", x)
