"""The `torch.compile` backend: regions round reductions become kernels; torch runs the rest."""

import collections
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._inductor import list_mode_options

from foldry.frontend.torch import calling, operators, regions, resizing
from foldry.frontend.torch.fusing import fused

# How many reductions were "taken" and "left" to torch, over all the graphs of this process.
reductions: collections.Counter[str] = collections.Counter()

_log = logging.getLogger(__name__)


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """AOTAutograd gives forward and backward graphs of ATen operators, free of mutation.

    Nothing is decomposed, so whatever is not taken still runs as the kernel that eager mode uses.
    `mode` and `options` are Inductor's settings: they are taken so that a program can change its
    backend and nothing else.
    """
    if ignored := {**list_mode_options(mode or "default"), **(options or {})}:
        _log.info("ignored Inductor's options %s", ", ".join(ignored))
    resizing.keep_whole(module)
    return aot_autograd(fw_compiler=_compile)(module, example_inputs)


def _compile(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
    present = sum(map(operators.is_reduction, module.graph.nodes))
    calls: dict[regions.Region, Callable[..., Any]] = {}
    for region in regions.find(module.graph):
        outcome = fused(region)
        names = ", ".join(node.name for node in region.nodes)
        if isinstance(outcome, str):
            _log.info("left %s: %s", names, outcome)
        else:
            _log.info("took %s", names)
            calls[region] = outcome
    taken = sum(operators.is_reduction(node) for region in calls for node in region.nodes)
    reductions.update(taken=taken, left=present - taken)
    graph = regions.replace(module.graph, calls)
    calling.use_bindings(graph)
    # Boxed arguments let the backward graph free each saved tensor after its last use.
    return boxed_nop(fx.GraphModule(module, graph), example_inputs)
