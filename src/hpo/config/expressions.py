"""Conditions and constraints: comparisons and arithmetic on parameters, and nothing else."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from simpleeval import EvalWithCompoundTypes, InvalidExpression

from hpo.core.errors import suggest
from hpo.core.hyperparameter import Declarations

_MAX_LENGTH, _MAX_DEPTH = 500, 250
_WORDS = {"true": True, "false": False, "null": None}
_FUNCTIONS = {"min": min, "max": max, "abs": abs}


def _on_floats(function: Callable[[float, float], float]) -> Callable[[Any, Any], float]:
    # Floats overflow at once, where huge integers and repeated text would eat time and memory.
    return lambda left, right: function(float(left), float(right))


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: _on_floats(operator.add),
    ast.Sub: _on_floats(operator.sub),
    ast.Mult: _on_floats(operator.mul),
    ast.Div: _on_floats(operator.truediv),
    ast.FloorDiv: _on_floats(operator.floordiv),
    ast.Mod: _on_floats(operator.mod),
    ast.Pow: _on_floats(math.pow),
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_SYNTAX = (
    *_OPERATORS,
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.And, ast.Or, ast.Compare, ast.Call),
    *(ast.Name, ast.Load, ast.Constant, ast.List, ast.Tuple),
)


class Expression:
    def __init__(self, text: object, known: Declarations) -> None:
        if not isinstance(text, str) or len(text) > _MAX_LENGTH:
            raise ValueError(f"Write a comparison of up to {_MAX_LENGTH} characters, such as: depth <= 4")
        self.text = text.strip()
        try:
            self._tree = ast.parse(self.text, mode="eval").body
        except (SyntaxError, RecursionError, MemoryError):
            raise ValueError(f'`{text}` cannot be read. Write a comparison, such as: optimizer == "sgd"') from None

        if _depth(self._tree) > _MAX_DEPTH:
            raise ValueError(f"This expression nests more than {_MAX_DEPTH} operations. Write it more simply.")
        self._tree = _DottedNames().visit(self._tree)
        nodes = list(ast.walk(self._tree))
        called = [node.func for node in nodes if isinstance(node, ast.Call)]
        if not all(isinstance(node, _SYNTAX) for node in nodes) or not all(
            isinstance(function, ast.Name) and function.id in _FUNCTIONS for function in called
        ):
            raise ValueError(f"`{text}` may use only parameters, arithmetic, comparisons, and, or, not, min, max, abs.")
        self.names = {n.id for n in nodes if isinstance(n, ast.Name) and n not in called and n.id not in _WORDS}
        for name in sorted(name for name in self.names if name not in known):
            is_value = any(name in declared.choices for declared in known.values())
            advice = f'Text needs quotes: "{name}".' if is_value else suggest(name, known)
            raise ValueError(f"`{text}` uses the unknown name '{name}'. {advice}")
        for node in nodes:
            if isinstance(node, ast.Compare) and isinstance(node.left, ast.Name) and node.left.id in known:
                _check_spelling(node, known[node.left.id].choices)

    def holds(self, values: Mapping[str, Any]) -> bool | None:
        """None if it turns on a parameter that this trial does not have."""

        def look_up(node: ast.Name) -> Any:
            return _WORDS[node.id] if node.id in _WORDS else values[node.id]

        evaluator = EvalWithCompoundTypes(operators=_OPERATORS, functions=dict(_FUNCTIONS), names=look_up)
        try:
            return bool(evaluator.eval(self.text, previously_parsed=self._tree))
        except KeyError:
            return None
        except (InvalidExpression, ArithmeticError, TypeError, ValueError) as error:
            given = ", ".join(f"{name}={values[name]}" for name in sorted(self.names) if name in values)
            raise ValueError(f"`{self.text}` cannot be computed for {given}: {error}.") from None


class _DottedNames(ast.NodeTransformer):
    """Reads `optim.lr` as the name of a nested parameter. No attribute is ever looked up."""

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        dotted = ast.unparse(node)
        return ast.Name(dotted, ast.Load()) if all(part.isidentifier() for part in dotted.split(".")) else node


def _depth(tree: ast.AST) -> int:
    depth, level = 0, [tree]
    while level := [child for node in level for child in ast.iter_child_nodes(node)]:
        depth += 1
    return depth


def _check_spelling(comparison: ast.Compare, choices: tuple[Any, ...]) -> None:
    """A misspelt value would make the comparison false for ever, without a word."""
    for operation, right in zip(comparison.ops, comparison.comparators, strict=True):
        for node in ast.walk(right):
            if choices and isinstance(node, ast.Constant) and isinstance(node.value, str):
                is_substring_test = node is right and isinstance(operation, ast.In | ast.NotIn)
                if node.value not in choices and not is_substring_test:
                    left = ast.unparse(comparison.left)
                    raise ValueError(f"{left} is never '{node.value}'. {suggest(node.value, map(str, choices))}")
