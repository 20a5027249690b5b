"""Whole models under eager mode and torch.compile, in turns, so that all meet the same noise.

Inductor takes long to compile: name one model to have each run fit in a minute.
"""

import argparse
import operator
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from foldry.frontend.torch import reductions


def sentences() -> tuple[Callable[..., Any], tuple[Any, ...]]:
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def embed(tokens: Any, mask: Any) -> Any:
        hidden = model(input_ids=tokens, attention_mask=mask).last_hidden_state
        weights = mask.unsqueeze(-1).expand(hidden.size()).float()
        return F.normalize((hidden * weights).sum(1) / weights.sum(1).clamp(min=1e-9))

    mask = torch.arange(64) < torch.randint(16, 65, (16, 1))
    return embed, (torch.randint(1000, 20000, (16, 64)), mask.long())


def images() -> tuple[Callable[..., Any], tuple[Any, ...]]:
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    return lambda x: model(x).pooler_output, (torch.randn(1, 3, 224, 224),)


MODELS = {"minilm": sentences, "dinov2": images}


@torch.no_grad()
def race(name: str, backends: list[str], rounds: int) -> None:
    fn, args = MODELS[name]()
    reductions.clear()
    runners = {"eager": fn} | {backend: torch.compile(fn, backend=backend) for backend in backends}
    expected = fn(*args)
    errors = {key: float((run(*args) - expected).abs().max()) for key, run in runners.items()}
    seconds: dict[str, list[float]] = {key: [] for key in runners}
    for _ in range(rounds):
        for key in random.sample(list(runners), len(runners)):  # each leaves its own heap behind
            start = time.perf_counter()
            runners[key](*args)
            seconds[key].append(time.perf_counter() - start)
    print(
        f"{name} on {tuple(args[0].shape)}, {torch.get_num_threads()} threads, median of {rounds}: "
        f"foldry took {reductions['taken']} of {reductions.total()} reductions"
    )
    medians = {key: statistics.median(times) for key, times in seconds.items()}
    for key, median in medians.items():
        speed = statistics.median(map(operator.truediv, seconds["eager"], seconds[key]))
        print(f"  {key:9}{median * 1e3:8.2f} ms  {speed:.2f}x  differs by {errors[key]:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--backends", nargs="+", default=["foldry", "inductor"])
    parser.add_argument("--rounds", type=int, default=101)
    options = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    for name in options.models:
        race(name, options.backends, options.rounds)


if __name__ == "__main__":
    main()
