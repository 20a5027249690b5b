"""The functions that foldry offers by name. Importing this makes NumPy's traceable too."""

from collections.abc import Callable
from typing import Any

from foldry.frontend.numpy_ops import (
    assigning,
    calculus,
    conveniences,
    diagonals,
    indexing,
    joining,
    moments,
    normalisers,
    norms,
    products,
    rearranging,
    reductions,
)

# Every module that implements NumPy's functions, with those that are public under their own name.
_PUBLIC = {
    assigning: "",
    calculus: "",
    conveniences: "",
    diagonals: "",
    indexing: "",
    joining: "",
    rearranging: "",
    reductions: "sum prod max min ptp minmax argmax argmin all any count_nonzero "
    "nansum nanprod nanmax nanmin nanargmax nanargmin",
    moments: "mean var std average nanmean nanvar nanstd",
    norms: "sum_of_squares norm vector_norm",
    products: "dot vecdot",
    normalisers: "logsumexp softmax log_softmax layer_norm rms_norm",
}

EAGER: dict[str, Callable[..., Any]] = {
    **{name: getattr(module, name) for module, names in _PUBLIC.items() for name in names.split()},
    "amax": reductions.max,
    "amin": reductions.min,
}
