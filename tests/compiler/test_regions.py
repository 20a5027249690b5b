"""What is proved of regions is true of the elements that they hold."""

import itertools
import random

from foldry.compiler.ir import regions
from foldry.compiler.ir.regions import Span
from foldry.core.sizes import symbol

SHAPE = (7, 8)


def elements(region):
    return set(itertools.product(*(range(x.start, x.stop, x.step) for x in region)))


def any_region(rng):
    picks = (range(rng.randrange(n), n, rng.choice([1, 1, 2, 3])) for n in SHAPE)
    return tuple(Span(x.start, rng.randint(1, len(x)), x.step) for x in picks)


def test_containment_is_exact_and_disjointness_and_hulls_are_safe():
    rng, proved = random.Random(0), 0
    for a, b in ((any_region(rng), any_region(rng)) for _ in range(3000)):
        assert regions.contains(a, b, SHAPE) == (elements(a) >= elements(b))
        assert elements(regions.hull(a, b, SHAPE)) >= elements(a) | elements(b)
        if regions.are_disjoint(a, b):
            proved += 1
            assert elements(a).isdisjoint(elements(b))
    assert proved > 2000


def test_no_two_regions_of_a_layer_overlap():
    rng = random.Random(0)
    given = [any_region(rng) for _ in range(500)]
    layers = regions.layers(given)
    assert [number for layer in layers for number in layer] == list(range(500))
    for a, b in (pair for layer in layers for pair in itertools.combinations(layer, 2)):
        assert elements(given[a]).isdisjoint(elements(given[b]))


def test_regions_that_follow_each_other_are_one_layer_however_many():
    n = symbol("n")
    rows = [(Span(n * i, n), Span(0, 3)) for i in range(50)]
    assert len(regions.layers(rows)) == len(regions.layers(rows[::-1])) == 1
    assert len(regions.layers([(Span(0, 1),), (Span(n - 1, 1),)])) == 2


def test_gaps_are_found_only_between_slabs():
    def rows(*span):
        return Span(*span), Span(0, 8)

    assert regions.gaps([rows(4, 2), rows(1, 2), rows(1, 1)], SHAPE) == [
        rows(0, 1),
        rows(3, 1),
        rows(6, 1),
    ]
    assert regions.gaps([rows(0, 4, 2)], SHAPE) is None
    assert regions.gaps([rows(0, 4), (Span(0, 7), Span(0, 1))], SHAPE) is None
