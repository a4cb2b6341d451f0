from hypothesis import given
from hypothesis import strategies as st

from hpo.core.pareto import layers, pareto_order


@given(st.integers(2, 3).flatmap(lambda n: st.lists(st.tuples(*[st.integers(0, 5)] * n), unique=True, max_size=20)))
def test_layers_follow_the_definition(points):
    left = set(range(len(points)))
    for layer in layers(points):
        beaten = {a for a in left for b in left - {a} if all(x <= y for x, y in zip(points[b], points[a], strict=True))}
        assert set(layer) == left - beaten
        left = beaten
    assert not left


def test_a_front_is_ordered_from_its_ends_inwards():
    assert pareto_order([(n, 4 - n) for n in range(5)] + [(9, 9)]) == [0, 4, 2, 1, 3, 5]
