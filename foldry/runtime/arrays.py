"""Users' arrays, of whichever library."""

from typing import Any

from foldry.spec import Spec


def spec_of(x: Any) -> Spec:
    return Spec(x.shape, str(x.dtype).removeprefix("torch."))
