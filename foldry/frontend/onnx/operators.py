"""The table of supported operators, which the modules beside this one fill.

An operator is a function of tracers. Its keyword-only parameters take the node's attributes, and
also the inputs of those names, as lists: such a *setting* must be known when the model is imported.
So `axes` arrives in one way, whichever opset made it an input. Three more keywords can be asked
for: the schema's `version`, the number of `outputs`, and the `result_type` that the inputs imply.

16-bit floats arrive as float32, and results are converted to the type that the schema gives them.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from foldry.frontend.tracing.tracer import Function


class Operator(NamedTuple):
    function: Callable[..., Any]
    parameters: frozenset[str]
    keywords: frozenset[str]  # the keyword-only ones


OPERATORS: dict[str, Operator] = {}


def define(name: str, function: Callable[..., Any]) -> None:
    parameters = inspect.signature(function).parameters.values()
    keywords = frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
    OPERATORS[name] = Operator(function, frozenset(p.name for p in parameters), keywords)


def defines(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for name in names:
            define(name, function)
        return function

    return register
