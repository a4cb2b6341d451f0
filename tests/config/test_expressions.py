import pytest

from hpo.config.expressions import Expression
from hpo.models.architectures import FAMILIES

VALUES = {"dim": 64, "depth": 3, "pool": "cls", "conv_stem": True}


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("dim * depth <= 2e2", True),
        ("1 < depth < 3 or dim % 5 == 0", False),
        ("pool in ['cls', 'mean'] and conv_stem == true", True),
        ("max(dim, 2 ** 7) / abs(-2) == 64", True),
        ("heads > 2", None),
    ],
)
def test_it_computes_comparisons(text, holds):
    assert Expression(text, FAMILIES["vit"]).holds(VALUES) is holds


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').getcwd()",
        "dim.__class__",
        "open('x')",
        "[x for x in (1,)]",
        "(lambda: 1)()",
        "f'{dim}'",
        "dim = 1",
    ],
)
def test_it_cannot_run_code(text):
    with pytest.raises(ValueError, match=r"may use only|cannot be read|unknown name"):
        Expression(text, FAMILIES["vit"])


@pytest.mark.parametrize("text", ["9 ** 9 ** 9 ** 9 > 1", "pool * 10 ** 9", "[1] * 10 ** 9", "dim / (depth - 3)"])
def test_runaway_arithmetic_is_an_error(text):
    with pytest.raises(ValueError, match="cannot be computed"):
        Expression(text, FAMILIES["vit"]).holds(VALUES)
