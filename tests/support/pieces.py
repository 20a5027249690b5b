"""Programs that build arrays from pieces. Each is exact, so it must match NumPy's bits."""

import random

import numpy as np


def integers(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).integers(-9, 10, shape).astype(dtype)


def stacked(x):
    return np.stack([row * 2 for row in x])


def ragged(x):
    return np.concatenate([row[: 40 + i % 7] for i, row in enumerate(x)])


def appended(x):
    out = x[:1]
    for i in range(1, len(x)):
        out = np.concatenate([out, x[i : i + 1] + 1])
    return out


def filled(x):
    out = np.zeros_like(x)
    for i in range(len(x)):
        out[i] = x[-1 - i]
    return out


def filled_through_a_view(x):
    out = np.zeros_like(x, shape=x.shape[::-1])
    for i in range(len(x)):
        out.T[i] = x[i]
    return out


def filled_by_columns(x):
    out = np.zeros_like(x, shape=x.shape[::-1])
    for i in range(len(x)):
        out[:, i] = x[i]
    return out


def accumulated(x):
    out = filled(x)
    for i in range(len(x)):
        out[i] += x[i]
    return out


def recurrence(x):
    out = x.copy()
    for i in range(1, len(x)):
        out[i] = np.maximum(out[i - 1] - 1, x[i])
    return out


def reduced(x):
    return stacked(x).sum(0)


LOOPS = [
    stacked,
    ragged,
    appended,
    filled,
    filled_through_a_view,
    filled_by_columns,
    accumulated,
    recurrence,
    reduced,
]


def random_program(seed):
    """A function of one matrix that assigns to it, joins it and reads it in random ways."""

    def program(x):
        rng = random.Random(seed)

        def span(size, length):
            step = rng.choice([s for s in (1, 1, 1, 2, 3) if (length - 1) * s < size])
            start = rng.choice([0, rng.randrange(size - (length - 1) * step)])
            last = start + (length - 1) * step
            if rng.random() < 0.2:
                return slice(last, start - 1 if start else None, -step)
            return slice(start, last + 1, step)

        def key(array, lengths):
            pairs = zip(array.shape, lengths, strict=True)
            return tuple(rng.randrange(-n, n) if m is None else span(n, m) for n, m in pairs)

        y = rng.choice([np.zeros_like, np.negative])(x)
        for _ in range(rng.choice([1, 2, 3, 6, 24])):
            source, action = rng.choice([x, x, y]), rng.random()
            sizes = list(map(min, source.shape, y.shape))
            lengths = [rng.choice([None, n, n, rng.randint(1, n)]) for n in sizes]
            if action < 0.45:
                y[key(y, lengths)] = source[key(source, lengths)] + 1
            elif action < 0.6:
                y[key(y, lengths)] += x[key(x, [None, None])]
            elif action < 0.7:
                y.T[key(y, lengths)[::-1]] = 3
            elif action < 0.8:
                y[key(y, [sizes[0], sizes[1]])][rng.randrange(sizes[0])] = x[0, 0]
            elif action < 0.85:
                y = y - 1
            else:
                axis = rng.randrange(2)
                parts = np.split(y, sorted(rng.choices(range(40), k=rng.choice([1, 2, 20]))), axis)
                y = np.concatenate([part + 1 for part in parts[::-1]], axis)
        endings = [
            lambda: y,
            lambda: y * x[0] + x,
            lambda: (y.T, y.real.max(0)),
            lambda: y.sum(1),
            lambda: y.T.reshape(-1)[1:],
            lambda: (y[key(y, [None, 5])], y[1:] - y[:-1]),
            lambda: np.stack([y.sum(1), y[:, 0], x.sum(1)], rng.randrange(2)),
        ]
        return rng.choice(endings)()

    return program


def assert_same(actual, expected):
    as_list = lambda results: results if isinstance(results, list | tuple) else [results]  # noqa: E731
    for a, b in zip(as_list(actual), as_list(expected), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)
