"""Derives the polynomials of foldry.compiler.elementary by Remez exchange. Needs mpmath.

python tools/fit_polynomials.py > foldry/compiler/elementary/coefficients.py
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
from mpmath import mp

mp.dps = 80
Real: TypeAlias = Any
GRID_POINTS = 1500
MARGIN = 1.002  # a reduction's quotient is rounded, so its remainder may overshoot a little


@dataclass(frozen=True)
class Fit:
    """`exact(x)` is to be computed as `known(x) + factor(x) * P(x)`.

    The leading terms stay outside P, so that they are exact and the fit is best where they rule.
    """

    name: str
    formula: str
    interval: tuple[Real, Real]
    terms: dict[int, int]  # by the width of the arithmetic
    exact: Callable[[Real], Real]
    known: Callable[[Real], Real]
    factor: Callable[[Real], Real]
    # An error counts relative to this; by default, to the exact value.
    unit: Callable[[Real], Real] | None = None


def around_zero(radius: Real) -> tuple[Real, Real]:
    return -radius * MARGIN, radius * MARGIN


def odd(
    name: str, formula: str, exact: Callable[[Real], Real], radius: Real, terms: dict[int, int]
) -> Fit:
    """x + x^3 P(x^2), as a fit in z = x^2."""
    interval = 0, (radius * MARGIN) ** 2
    return Fit(name, formula, interval, terms, lambda z: exact(z**0.5), mp.sqrt, lambda z: z**1.5)


def erf_exponent(bits: int, terms: int) -> Fit:
    eps = mp.mpf(float(np.finfo(f"float{bits}").eps))
    limit = mp.sqrt(-mp.log(eps / 2))
    # An error in the exponent reaches erf scaled by erfc. The floor keeps the far end, which would
    # otherwise be free, close enough that erf rounds to 1 there.
    floor = 2 * eps
    return Fit(
        "ERF", "erf(x) = -expm1(-x - x P(x))", (0, limit), {bits: terms},
        lambda x: -mp.log(mp.erfc(x)), lambda x: x, lambda x: x,
        unit=lambda x: mp.erf(x) / max(mp.erfc(x), floor),
    )  # fmt: skip


def scaled_erfc(bits: int, terms: int) -> Fit:
    """A fit in u - 1/2, since powers of a variable that is centred on 0 cancel less."""
    limit = mp.sqrt(-mp.log(float(np.finfo(f"float{bits}").smallest_subnormal))) * 1.01

    def exact(centred: Real) -> Real:
        x = 3 * (0.5 + centred) / (0.5 - centred)
        return mp.erfc(x) * mp.exp(x * x) * (1 + 2 * x)

    return Fit(
        "ERFC", "erfc(x) = exp(-x^2) (1 + u P(u - 1/2)) / (1 + 2x), with u = x / (x + 3)",
        (-0.5, limit / (limit + 3) - 0.5), {bits: terms},
        exact, lambda centred: 1, lambda centred: centred + 0.5,
    )  # fmt: skip


def exp2(x: Real) -> Real:
    return mp.power(2, x)


LOG_RADIUS = (mp.sqrt(2) - 1) / (mp.sqrt(2) + 1)
LOG_INTERVAL = 0, (LOG_RADIUS * MARGIN) ** 2

FITS = (
    Fit("EXP", "exp(x) = 1 + x P(x)", around_zero(mp.ln2 / 2), {32: 5, 64: 11},
        mp.exp, lambda x: 1, lambda x: x),
    Fit("EXP2", "2^x = 1 + x P(x)", around_zero(0.5), {32: 5, 64: 11},
        exp2, lambda x: 1, lambda x: x),
    Fit("EXPM1", "expm1(x) = x + x^2 P(x)", around_zero(mp.ln2 / 2), {32: 5, 64: 11},
        mp.expm1, lambda x: x, lambda x: x**2),
    Fit("LOG", "2 atanh(x) = 2x + x^3 P(x^2)", LOG_INTERVAL, {32: 3, 64: 7},
        lambda z: 2 * mp.atanh(z**0.5), lambda z: 2 * z**0.5, lambda z: z**1.5),
    Fit("LONG_LOG", "2 atanh(x) = 2x + 2/3 x^3 + x^5 P(x^2)", LOG_INTERVAL, {64: 8},
        lambda z: 2 * mp.atanh(z**0.5), lambda z: 2 * z**0.5 + 2 * z**1.5 / 3, lambda z: z**2.5),
    Fit("SHORT_LOG2", "2 atanh(x) / log(2) = x P(x^2)", LOG_INTERVAL, {64: 5},
        lambda z: 2 * mp.atanh(z**0.5) / mp.ln2, lambda z: 0, mp.sqrt),
    Fit("SHORT_EXP2", "2^x = 1 + x P(x)", around_zero(0.5), {64: 6},
        exp2, lambda x: 1, lambda x: x),
    Fit("CBRT", "cbrt(x) = P(x)", (mp.sqrt(0.5), mp.sqrt(2)), {32: 3, 64: 6},
        mp.cbrt, lambda x: 0, lambda x: 1),
    odd("SIN", "sin(x) = x + x^3 P(x^2)", mp.sin, mp.pi / 4, {32: 3, 64: 6}),
    Fit("COS", "cos(x) = 1 + x^2 P(x^2)", (0, (mp.pi / 4 * MARGIN) ** 2), {32: 4, 64: 7},
        lambda z: mp.cos(z**0.5), lambda z: 1, lambda z: z),
    odd("ASIN", "asin(x) = x + x^3 P(x^2)", mp.asin, 0.5, {32: 5, 64: 12}),
    odd("ATAN", "atan(x) = x + x^3 P(x^2)", mp.atan, 1, {32: 8, 64: 20}),
    erf_exponent(32, terms=8),
    erf_exponent(64, terms=23),
    scaled_erfc(32, terms=9),
    scaled_erfc(64, terms=22),
)  # fmt: skip


def alternating_peaks(errors: Sequence[Real], count: int) -> list[int]:
    """Where the error peaks between its changes of sign, less the lowest peaks at the ends."""
    runs = groupby(range(len(errors)), lambda i: errors[i] > 0)
    peaks = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def remez(fit: Fit, terms: int) -> tuple[list[Real], Real]:
    """The minimax coefficients, lowest power first, and the relative error that they leave."""
    low, high = fit.interval
    angles = (mp.pi * (i + 0.5) / GRID_POINTS for i in range(GRID_POINTS))
    grid = [low + (high - low) * (1 - mp.cos(angle)) / 2 for angle in angles]
    wanted = [(fit.exact(x) - fit.known(x)) / fit.factor(x) for x in grid]
    weights = [abs(fit.factor(x) / (fit.unit or fit.exact)(x)) for x in grid]
    peaks = [(2 * k + 1) * GRID_POINTS // (2 * terms + 2) for k in range(terms + 1)]
    while True:
        system = [
            [*(grid[i] ** power for power in range(terms)), (-1) ** k / weights[i]]
            for k, i in enumerate(peaks)
        ]
        *coefficients, level = mp.lu_solve(system, [wanted[i] for i in peaks])
        errors = [
            (mp.polyval(coefficients[::-1], x) - y) * weight
            for x, y, weight in zip(grid, wanted, weights, strict=True)
        ]
        worst = max(map(abs, errors))
        if worst < 1.001 * abs(level):
            return coefficients, worst
        peaks = alternating_peaks(errors, terms + 1)


def row(fit: Fit, bits: int) -> list[str]:
    coefficients, error = remez(fit, fit.terms[bits])
    numbers = [f"{np.dtype(f'float{bits}').type(float(c))!s}," for c in coefficients]
    per_line = {32: 5, 64: 3}[bits]
    return [
        f"    FLOAT{bits}: (  # relative error {float(error):.1e}",
        *(" " * 8 + " ".join(numbers[i : i + per_line]) for i in range(0, len(numbers), per_line)),
        "    ),",
    ]


def main() -> None:
    print('"""Minimax polynomials P, lowest power first. Written by tools/fit_polynomials.py."""')
    print("\nfrom foldry.core.dtypes import FLOAT32, FLOAT64")
    for (name, formula), fits in groupby(FITS, lambda fit: (fit.name, fit.formula)):
        rows = [line for fit in fits for bits in fit.terms for line in row(fit, bits)]
        print("", f"# {formula}", f"{name} = {{", *rows, "}  # fmt: skip", sep="\n")


if __name__ == "__main__":
    main()
