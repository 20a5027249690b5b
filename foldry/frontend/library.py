"""The functions that foldry offers by name. Importing this makes NumPy's traceable too."""

from collections.abc import Callable
from typing import Any

from foldry.frontend import conveniences, indexing, moments, reductions  # noqa: F401

_PUBLIC = {
    reductions: "sum prod max min ptp minmax argmax argmin all any count_nonzero "
    "nansum nanprod nanmax nanmin nanargmax nanargmin",
    moments: "mean var std average nanmean nanvar nanstd",
}

EAGER: dict[str, Callable[..., Any]] = {
    **{name: getattr(module, name) for module, names in _PUBLIC.items() for name in names.split()},
    "amax": reductions.max,
    "amin": reductions.min,
}
