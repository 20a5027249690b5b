"""4. Your own reduction: an identity, a lift, a combine and a finish."""

import numpy as np

import foldry


class Margin(foldry.Reducer):
    """How far the largest value is ahead of the next. The state is those two."""

    def identity(self):
        return -np.inf, -np.inf

    def lift(self, x, index):
        return x, -np.inf

    def combine(self, a, b):
        second = np.maximum(np.minimum(a[0], b[0]), np.maximum(a[1], b[1]))
        return np.maximum(a[0], b[0]), second

    def finish(self, state, count):
        return state[0] - state[1]


margin = Margin()

# Lanes and threads combine states in any grouping, so `combine` must be associative and
# commutative, and the identity must change nothing. This raises if it finds otherwise.
foldry.check_laws(margin)

logits = np.random.default_rng(0).standard_normal((64, 1000), dtype=np.float32)
ranked = np.sort(logits, axis=1)
np.testing.assert_array_equal(margin(logits, axis=1), ranked[:, -1] - ranked[:, -2])


# It fuses like any other reduction: both of these share one pass over the logits.
@foldry.jit
def predict(logits):
    return logits.argmax(1), margin(logits, axis=1) > 0.5


labels, confident = predict(logits)
print(predict.explain(logits))
print(f"{confident.sum()} of {len(labels)} predictions are confident")
