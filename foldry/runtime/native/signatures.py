"""Native routines that encode a call's arguments as bytes, and look its launch up by them.

An array is encoded as its type and layout, a number as its type, a container as its items, and
anything else as its identity. Each routine's `self` is a `Context`.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from foldry.runtime.native import cpython
from foldry.runtime.native.assembler import Operand, Routine, Word
from foldry.runtime.native.cpython import TYPE, length, tuple_items

CALL = "foldry_call"
ENCODE = "foldry_encode"

_MOST_WORDS = 8192  # over 1,000 matrices; a longer call is not encoded, and takes the slow way
# These keep a call within a small stack. A longer signature moves to the heap, and a call with more
# leaves or deeper containers takes the slow way too.
_STACK_WORDS, _MOST_LEAVES, _MOST_DEPTH = 512, 2048, 32

# A signature under way has its start, where the next word goes, the end of the room, that room if
# it is on the heap, the list of the leaves met so far, the number of open containers, and whether
# it has been given up. Its first room follows.
_START, _CURSOR, _END, _HEAP, _LEAVES, _DEPTH, _FAILED, _ROOM = range(8)


class Entry(NamedTuple):
    call: Callable[..., Any]
    inputs: bytes  # as words, the numbers of the leaves that it takes
    holds: Callable[[], bool] | None
    keep: object  # whatever was encoded by identity, so that nothing else can get its address


class Family(NamedTuple):
    """The entries for one signature, by the bits of the numbers that they were made for."""

    fixed: bytes  # as words, which leaves those are
    entries: dict[bytes, Entry]


class Context(NamedTuple):
    families: dict[bytes, Family]
    # The types of leaves: None for a number, or what makes an ndarray or a DeviceArray of one.
    adopters: dict[type, Callable[[Any], Any] | None]
    otherwise: Callable[..., Any]
    bypass: ContextVar[Any]  # while it is not None, every call goes to `otherwise`
    none: None = None
    true: bool = True
    ndarray_type: type = np.ndarray
    int_type: type = int
    list_type: type = list
    dict_type: type = dict


def define(module: Any) -> None:
    for routine in (_grow, _array, _items, _object, _arguments, _find, _encode, _call):
        routine(module)


def _field(kind: Any, record: Word, name: str) -> Word:
    return tuple_items(record)[kind._fields.index(name)]


def _fail_if(f: Routine, key: Word, condition: Word) -> None:
    with f.when(condition):
        key[_FAILED] = 1
        f.give()


def _grow(module: Any) -> None:
    """Moves the signature to the heap. If it cannot, further words overwrite the failed ones."""
    f = Routine(module, "foldry_grow", 1)
    (key,) = f.args
    used, key[_CURSOR] = key[_CURSOR] - key[_START], key[_START]
    _fail_if(f, key, key[_HEAP])
    key[_HEAP] = heap = f.call("PyMem_Malloc", _MOST_WORDS * 8)
    _fail_if(f, key, heap.equals(0))
    f.call("memcpy", heap, key[_START], used)
    key[_START], key[_CURSOR], key[_END] = heap, heap + used, heap.address(_MOST_WORDS)
    f.give()


def _write(f: Routine, key: Word, *words: Operand) -> None:
    with f.when(key[_CURSOR].address(len(words)) > key[_END]):
        f.call("foldry_grow", key)
    cursor = key[_CURSOR]
    for number, word in enumerate(words):
        cursor[number] = word
    key[_CURSOR] = cursor.address(len(words))


def _add_leaf(f: Routine, key: Word, leaf: Word) -> None:
    with f.when(f.call("PyList_Append", key[_LEAVES], leaf).low_half()):
        key[_FAILED] = 1


def _array(module: Any) -> None:
    f = Routine(module, "foldry_encode_array", 2)
    key, x = f.args
    ndim = x[cpython.NDIM].low_half()
    code = x[cpython.DTYPE][cpython.TYPE_CODE]
    has_unit = (code & 0xFF).equals(ord("M")) | (code & 0xFF).equals(ord("m"))
    _write(f, key, has_unit.where(x[cpython.DTYPE], code), ndim)  # no code tells days from seconds
    with f.count(ndim) as axis:
        _write(f, key, x[cpython.SHAPE][axis], x[cpython.STRIDES][axis])
    _add_leaf(f, key, x)
    f.give()


def _items(module: Any) -> None:
    """Takes over the reference to a tuple, or to NULL if that could not be made."""
    f = Routine(module, "foldry_encode_items", 4)
    context, key, items, by_identity = f.args
    _fail_if(f, key, items.equals(0))
    _write(f, key, length(items))
    key[_DEPTH] = key[_DEPTH] + 1
    with f.count(length(items)) as number:
        with f.when(by_identity):
            _write(f, key, tuple_items(items)[number])
        with f.when(by_identity.equals(0)):
            f.call("foldry_encode_object", context, key, tuple_items(items)[number])
    key[_DEPTH] = key[_DEPTH] - 1
    f.call("Py_DecRef", items)
    f.give()


def _object(module: Any) -> None:
    f = Routine(module, "foldry_encode_object", 3)
    context, key, x = f.args
    kind, overflow = x[TYPE], f.stack(1)

    def is_exactly(name: str) -> Word:
        return kind.equals(_field(Context, context, f"{name}_type"))

    def encode_items(iterable: Word, by_identity: bool = False) -> None:
        # Of a copy, since another thread may change a list while an adopter runs.
        items = f.call("PySequence_Tuple", iterable)
        f.call("foldry_encode_items", context, key, items, int(by_identity))

    _fail_if(f, key, key[_FAILED] | (key[_DEPTH] > _MOST_DEPTH))
    _write(f, key, kind)
    with f.when(is_exactly("ndarray")):
        f.give(f.call("foldry_encode_array", key, x))
    with f.when(is_exactly("int")):
        f.call("PyLong_AsLongLongAndOverflow", x, overflow)
        _fail_if(f, key, overflow[0].low_half())
        _add_leaf(f, key, x)
        f.give()
    flags = f.call("PyType_GetFlags", kind)
    with f.when(is_exactly("list") | (flags & cpython.TUPLE_SUBCLASS)):
        encode_items(x)
        f.give()
    with f.when(is_exactly("dict")):
        encode_items(x, by_identity=True)
        values = f.call("PyDict_Values", x)
        _fail_if(f, key, values.equals(0))
        encode_items(values)
        f.give(f.call("Py_DecRef", values))
    _fail_if(f, key, flags & (cpython.LIST_SUBCLASS | cpython.DICT_SUBCLASS))

    adopter = cpython.dict_item(f, _field(Context, context, "adopters"), kind)
    with f.when(adopter.equals(0)):
        _write(f, key, x)
        f.give()
    with f.when(adopter.equals(_field(Context, context, "none"))):
        _add_leaf(f, key, x)
        f.give(f.call("Py_DecRef", adopter))
    adopted = f.call("PyObject_CallOneArg", adopter, x)
    f.call("Py_DecRef", adopter)
    _fail_if(f, key, adopted.equals(0))
    on_host = adopted[TYPE].equals(_field(Context, context, "ndarray_type"))
    with f.when(on_host):
        f.call("foldry_encode_array", key, adopted)
    with f.when(on_host.equals(0)):  # a DeviceArray's layout and device, which are interned
        _write(f, key, tuple_items(adopted)[1], tuple_items(adopted)[2])
        _add_leaf(f, key, adopted)
    f.give(f.call("Py_DecRef", adopted))


def _arguments(module: Any) -> None:
    """The signature as bytes, or NULL. The leaves are added to a list."""
    f = Routine(module, "foldry_encode_arguments", 5)
    context, args, count, names, leaves = f.args
    key, total, signature = f.stack(_ROOM + _STACK_WORDS), f.stack(1), f.stack(1)
    key[_START] = key[_CURSOR] = key.address(_ROOM)
    key[_END], key[_LEAVES], total[0] = key.address(_ROOM + _STACK_WORDS), leaves, count
    key[_HEAP] = key[_DEPTH] = key[_FAILED] = signature[0] = 0
    _write(f, key, count)
    with f.when(names):
        total[0] = count + length(names)
        f.call("Py_IncRef", names)
        f.call("foldry_encode_items", context, key, names, 1)
    with f.count(total[0]) as number:
        f.call("foldry_encode_object", context, key, args[number])
    with f.when((key[_FAILED] | (length(leaves) > _MOST_LEAVES)).equals(0)):
        signature[0] = f.call("PyBytes_FromStringAndSize", key[_START], key[_CURSOR] - key[_START])
    with f.when(key[_HEAP]):
        f.call("PyMem_Free", key[_HEAP])
    f.give(signature[0])


def _find(module: Any) -> None:
    """A new reference to the entry, or NULL."""
    f = Routine(module, "foldry_find", 5)
    context, leaves = f.args[0], f.args[4]

    def look_up(table: Word, key: Word, owner: Word | None = None) -> Word:
        """Takes over the references to the key, which may be NULL, and to the table's owner."""

        def release() -> None:
            for reference in [key] if owner is None else [key, owner]:
                f.call("Py_DecRef", reference)

        with f.when(key.equals(0)):
            release()
            f.give(0)
        found = cpython.dict_item(f, table, key)
        release()
        with f.when(found.equals(0)):
            f.give(0)
        return found

    bypass = f.stack(1)
    bypass[0] = 0
    f.call("PyContextVar_Get", _field(Context, context, "bypass"), 0, bypass)
    f.call("Py_DecRef", bypass[0])
    with f.when(bypass[0].differs(_field(Context, context, "none"))):
        f.give(0)
    signature = f.call("foldry_encode_arguments", *f.args)
    family = look_up(_field(Context, context, "families"), signature)
    fixed = _field(Family, family, "fixed")
    bits = f.stack(length(fixed) // 8)
    with f.count(length(fixed) // 8) as number:
        leaf = cpython.list_items(leaves)[cpython.bytes_content(fixed)[number]]
        cpython.store_bits(f, leaf, bits.address(number))
    values = f.call("PyBytes_FromStringAndSize", bits, length(fixed))
    f.give(look_up(_field(Family, family, "entries"), values, owner=family))


def _new_list(f: Routine) -> Word:
    leaves = f.call("PyList_New", 0)
    with f.when(leaves.equals(0)):
        f.give(0)
    return leaves


def _encode(module: Any) -> None:
    """For Python: the signature of its arguments, or None."""
    f = Routine(module, ENCODE, 4)
    leaves = _new_list(f)
    signature = f.call("foldry_encode_arguments", *f.args, leaves)
    f.call("Py_DecRef", leaves)
    with f.when(signature | f.call("PyErr_Occurred")):
        f.give(signature)
    none = _field(Context, f.args[0], "none")
    f.call("Py_IncRef", none)
    f.give(none)


def _call(module: Any) -> None:
    """For Python: calls the entry for its arguments if one holds, and else `otherwise`."""
    f = Routine(module, CALL, 4)
    context, args, count, names = f.args
    leaves, valid = _new_list(f), f.stack(1)
    entry = f.call("foldry_find", *f.args, leaves)
    with f.when(entry):
        holds, valid[0] = _field(Entry, entry, "holds"), 1
        with f.when(holds.differs(_field(Context, context, "none"))):
            answer = f.call("PyObject_CallNoArgs", holds)
            valid[0] = answer.equals(_field(Context, context, "true"))
            f.call("Py_DecRef", answer)
        with f.when(valid[0]):
            numbers = _field(Entry, entry, "inputs")
            arity = length(numbers) // 8
            inputs = f.stack(arity)
            with f.count(arity) as place:
                inputs[place] = cpython.list_items(leaves)[cpython.bytes_content(numbers)[place]]
            result = f.call("PyObject_Vectorcall", _field(Entry, entry, "call"), inputs, arity, 0)
            f.call("Py_DecRef", entry)
            f.call("Py_DecRef", leaves)
            f.give(result)
        f.call("Py_DecRef", entry)
    f.call("Py_DecRef", leaves)
    with f.when(f.call("PyErr_Occurred")):
        f.give(0)
    f.give(f.call("PyObject_Vectorcall", _field(Context, context, "otherwise"), args, count, names))
