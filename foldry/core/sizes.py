"""Sizes known only at call time: polynomials over names, in a form that makes equal ones equal."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias


@dataclass(frozen=True)
class _Quotient:
    dividend: Size
    divisor: Size

    def __repr__(self) -> str:
        parts = map(str, (self.dividend, self.divisor))
        return "({} // {})".format(*(p if re.fullmatch(r"\w+", p) else f"({p})" for p in parts))


@dataclass(frozen=True)
class _Positive:
    size: Size

    def __repr__(self) -> str:
        return f"max({self.size}, 0)"


_Factor: TypeAlias = str | _Quotient | _Positive
_Terms: TypeAlias = Iterable[tuple[tuple[_Factor, ...], int]]


@dataclass(frozen=True)
class Symbolic:
    """A sum of products. `==` compares the formulas; arithmetic gives an int where it can."""

    terms: tuple[tuple[tuple[_Factor, ...], int], ...]

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | Symbolic):
            return NotImplemented
        return _collect([*self.terms, *_terms(other)])

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, int | Symbolic):
            return NotImplemented
        return _collect((a + b, m * n) for a, m in self.terms for b, n in _terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    def __repr__(self) -> str:
        text = ""
        for factors, n in self.terms:
            product = [abs(n)] * (abs(n) != 1 or not factors) + [*factors]
            text += (" - " if n < 0 else " + ") + "*".join(map(str, product))
        return text[3:] if self.terms[0][1] > 0 else "-" + text[3:]


Size: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Size, ...]


def symbol(name: str) -> Symbolic:
    return _single(name)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def maximum(a: Size, b: Size) -> Size:
    return b + _positive(a - b)


def minimum(a: Size, b: Size) -> Size:
    return a - _positive(a - b)


def is_natural(size: Size) -> bool:
    """Whether the size is certain not to be negative."""
    return size >= 0 if isinstance(size, int) else maximum(size, 0) == size


def ceil_divide(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def exact_divide(a: Size, b: Size) -> Size | None:
    """`a / b` where that is whole whatever the names stand for, else None."""
    if b == 0:
        return None
    if a == b:
        return 1
    (divisor, scale), *more = _terms(b)
    if more or any(n % scale or Counter(divisor) - Counter(factors) for factors, n in _terms(a)):
        return None
    return _collect(
        (tuple((Counter(factors) - Counter(divisor)).elements()), n // scale)
        for factors, n in _terms(a)
    )


def evaluate(size: Size, values: Mapping[str, Any], larger: Callable[[Any, Any], Any] = max) -> Any:
    """The size for these values of its names: ints, or anything that has their arithmetic."""
    if isinstance(size, int):
        return size

    def value(factor: _Factor) -> Any:
        if isinstance(factor, str):
            return values[factor]
        if isinstance(factor, _Positive):
            return larger(evaluate(factor.size, values, larger), 0)
        divisor = evaluate(factor.divisor, values, larger)
        return evaluate(factor.dividend, values, larger) // larger(divisor, 1)

    return sum(math.prod(map(value, factors), start=n) for factors, n in size.terms)


def _terms(size: Size) -> _Terms:
    return size.terms if isinstance(size, Symbolic) else [((), size)]


def _single(factor: _Factor) -> Symbolic:
    return Symbolic((((factor,), 1),))


def _collect(terms: _Terms) -> Size:
    totals: Counter[tuple[_Factor, ...]] = Counter()
    for factors, n in terms:
        totals[tuple(sorted(factors, key=str))] += n
    kept = sorted(((f, n) for f, n in totals.items() if n), key=lambda t: (not t[0], str(t[0])))
    return Symbolic(tuple(kept)) if any(factors for factors, _ in kept) else totals[()]


def _floor_divide(a: Size, b: Size) -> Size:
    """For a dividend that is not negative; a divisor that turns out to be 0 counts as 1."""
    exact = exact_divide(a, b)
    return _single(_Quotient(a, b)) if exact is None else exact


def _positive(size: Size) -> Size:
    """`max(size, 0)`, given that no name stands for a negative number."""
    if isinstance(size, int):
        return max(size, 0)
    if all(n > 0 for _, n in size.terms):
        return size
    if size.terms[0][1] < 0:  # one spelling for max(p, 0) and max(-p, 0), so that they cancel
        return size + _positive(-size)
    return _single(_Positive(size))


def split_constant(size: Size) -> tuple[Size, int]:
    """The size as the sum of a part that has names in it and a number."""
    constant = dict(_terms(size)).get((), 0)
    return size - constant, constant


def encode(size: Size) -> Any:
    """As JSON holds it: an int, or a list of terms, each a coefficient and then its factors."""

    def factor(f: _Factor) -> Any:
        return f if isinstance(f, str) else [encode(part) for part in vars(f).values()]

    return size if isinstance(size, int) else [[n, *map(factor, fs)] for fs, n in size.terms]


def decode(data: Any) -> Size:
    def factor(f: Any) -> _Factor:
        if isinstance(f, str):
            return f
        return _Positive(decode(f[0])) if len(f) == 1 else _Quotient(decode(f[0]), decode(f[1]))

    if isinstance(data, int):
        return data
    return Symbolic(tuple((tuple(map(factor, factors)), n) for n, *factors in data))


def names(size: Size) -> set[str]:
    found = set()
    for factors, _ in _terms(size):
        for f in factors:
            found |= {f} if isinstance(f, str) else set().union(*map(names, vars(f).values()))
    return found
