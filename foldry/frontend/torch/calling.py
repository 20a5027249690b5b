"""Keeps the calls of a compiled graph cheap.

They run between matrix products, on cold caches, where each step of Python costs ten times what it
does in a loop.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from foldry.frontend.torch.layouts import Layout
from foldry.runtime import arrays
from foldry.runtime.cpu import pool
from foldry.runtime.dispatch import Memo
from foldry.runtime.module import Module
from foldry.runtime.native import calls

_ops = torch.ops.aten
# The same operators with the same parameters, through the quicker bindings that eager mode uses.
_FUNCTIONS = {
    _ops.addmm.default: torch.addmm,
    _ops.bmm.default: torch.bmm,
    _ops.mm.default: torch.mm,
    _ops.permute.default: torch.permute,
    _ops.select.int: torch.select,
    _ops.t.default: torch.t,
    _ops.transpose.int: torch.transpose,
    _ops.unsqueeze.default: torch.unsqueeze,
}
_METHODS = {_ops.expand.default: "expand", _ops.view.default: "view"}


def use_bindings(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.target in _METHODS:
            node.op, node.target = "call_method", _METHODS[node.target]
        elif node.target in _FUNCTIONS:
            node.target = _FUNCTIONS[node.target]


def region_function(
    module: Module, numbers: Sequence[type | None], expected: Sequence[Layout]
) -> Callable[..., Any]:
    """`numbers` has the type of each input that is no tensor, and `expected` is for the results."""
    state, parallel = calls.pool_state(), _openmp_parallel()
    launches = Memo[Callable[..., Any]]()
    geometries = [functools.lru_cache(layout.geometry) for layout in expected]

    def foldry_region(*inputs: Any) -> list[Any]:
        # A launch takes an address for an array, which saves making a NumPy view of each tensor.
        words, layouts = [], []
        for number, x in zip(numbers, inputs, strict=True):
            words.append(number(x) if number else x.data_ptr())
            if not number:
                layouts.append((x.shape, x.stride(), words[-1] == 0 or x.is_neg()))
        if (launch := launches.get(key := tuple(layouts))) is None:
            words = [(number or arrays.adopt)(x) for number, x in zip(numbers, inputs, strict=True)]
            launch = module.bind(words, ())
            if not any(is_lazy for _, _, is_lazy in layouts):  # else its memory is not its value
                launches.put(key, launch)
        # torch's workers spin between its operators, and would keep the cores from foldry's.
        state[pool.OPENMP] = parallel
        try:
            results = launch(*words)
        finally:
            state[pool.OPENMP] = 0
        # The strides are set in place, since autograd forbids later writes to a view.
        tensors = (arrays.as_tensor(x).contiguous() for x in results)
        return [
            x.as_strided_(*geometry(x.shape))
            for x, geometry in zip(tensors, geometries, strict=True)
        ]

    return foldry_region


@functools.cache
def _openmp_parallel() -> int:
    """The address of the function that runs a job on torch's threads; 0 without OpenMP."""
    if not torch.backends.openmp.is_available():
        return 0
    return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
