"""Finds calls in a script, and works out the values of their arguments where the text alone tells them."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from simpleeval import EvalWithCompoundTypes

from hpo.core.errors import InputError
from hpo.user_code.loading import read_source

_LONGEST_SCRIPT_BYTES = 1_000_000
_LONGEST_RANGE = 10_000


class UnknownValueError(Exception):
    """Only running the script would tell the value."""


class Script:
    """A script as it runs with no arguments: each option of its parser and each function's argument has its default."""

    def __init__(self, path: Path) -> None:
        if len(source := read_source(path)) > _LONGEST_SCRIPT_BYTES:
            raise InputError(f"{path} is larger than {_LONGEST_SCRIPT_BYTES:,} bytes, the limit for a script.")
        try:
            self.tree = ast.parse(source, str(path))
        except (SyntaxError, ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid Python: {error}.") from None
        self._scope_of: dict[ast.AST, ast.AST] = {}
        self._assigned: dict[tuple[ast.AST, str], list[ast.expr]] = defaultdict(list)
        self._conditions: dict[ast.AST, list[tuple[ast.expr, bool]]] = {self.tree: []}
        """The tests of the `if` statements around each node, each with the outcome that leads to the node."""
        self._index(self.tree, self.tree)
        self._options = {name: default for call in self.calls("add_argument") for name, default in _options_of(call)}

    def _index(self, parent: ast.AST, scope: ast.AST) -> None:
        for node in ast.iter_child_nodes(parent):
            self._scope_of[node], self._conditions[node] = scope, self._conditions[parent]
            if isinstance(parent, ast.If) and node is not parent.test:
                self._conditions[node] = [*self._conditions[parent], (parent.test, node in parent.body)]
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self._assigned[scope, ast.unparse(target)].append(node.value)
            if isinstance(node, ast.FunctionDef):
                for argument, default in zip(reversed(node.args.args), reversed(node.args.defaults), strict=False):
                    self._assigned[node, argument.arg].append(default)
            self._index(node, node if isinstance(node, ast.FunctionDef) else scope)

    def calls(self, *names: str) -> list[ast.Call]:
        """The calls of functions or methods with one of these names, in the script's order."""
        found = (node for node in ast.walk(self.tree) if isinstance(node, ast.Call) and called(node) in names)
        return sorted(found, key=lambda call: call.lineno)

    def defines(self, name: str) -> bool:
        """Whether importing the script gives this name. What stands under `if __name__ == ...` does not count."""
        return any(name in _names_bound_by(statement) for statement in self.tree.body)

    def follow(self, node: ast.expr) -> ast.expr:
        """The expression that a name was last given before this use of it, and the branch that a condition takes."""
        if isinstance(node, ast.IfExp):
            with suppress(UnknownValueError):
                return self.follow(node.body if self.value(node.test) else node.orelse)
        if isinstance(node, ast.Name):
            scope = self._scope_of.get(node, self.tree)
            own = [each for each in self._assigned[scope, node.id] if _ends_before(each, node)]
            outer = self._assigned[self.tree, node.id] if scope is not self.tree else []
            if given := next(filter(self._is_reached, reversed([*outer, *own])), None):
                return self.follow(given)
        return node

    def changes_to(self, name: str) -> list[ast.expr]:
        """The places that set an item of the dict with this name, or update it."""
        items = (n for n in ast.walk(self.tree) if isinstance(n, ast.Subscript) and isinstance(n.ctx, ast.Store))
        changes: list[ast.expr] = [*items, *self.calls("update", "setdefault")]
        return [node for node in changes if re.match(rf"{name}[.\[]", ast.unparse(node)) and self._is_reached(node)]

    def _is_reached(self, node: ast.expr) -> bool:
        """False if it stands in a branch that is known not to be taken."""
        for test, outcome in self._conditions[node]:
            with suppress(UnknownValueError):
                if bool(self.value(test)) != outcome:
                    return False
        return True

    def value(self, node: ast.expr) -> Any:
        """Knows literals, arithmetic, comprehensions and Tune's distributions. Else raises UnknownValueError."""
        from hpo.engine.trainables import tune_distribution

        evaluator = EvalWithCompoundTypes(
            names=self._value_of_name, functions={"range": _range, "int": int, "float": float, "list": list}
        )

        def call(node: ast.Call) -> Any:
            function = tune_distribution(called(node)) or evaluator.functions[ast.unparse(node.func)]
            keywords = {str(keyword.arg): evaluator._eval(keyword.value) for keyword in node.keywords}
            return function(*map(evaluator._eval, node.args), **keywords)

        evaluator.nodes |= {ast.Call: call, ast.Attribute: self._value_of_attribute}
        try:
            return evaluator.eval("", previously_parsed=node)
        except Exception:
            raise UnknownValueError from None

    def _value_of_name(self, node: ast.Name) -> Any:
        if (given := self.follow(node)) is node:
            raise UnknownValueError
        return self.value(given)

    def _value_of_attribute(self, node: ast.Attribute) -> Any:
        if node.attr in ("MAXIMIZE", "MINIMIZE"):  # Optuna's StudyDirection
            return node.attr.lower()
        if "arg" not in ast.unparse(node.value).lower():
            raise UnknownValueError
        return self.value(self._options[node.attr])


def called(call: ast.Call) -> str:
    """The last part of the called name: `Tuner` for `tune.Tuner(...)`."""
    return ast.unparse(call.func).rpartition(".")[2]


def argument(call: ast.Call, name: str, position: int | None = None) -> ast.expr | None:
    named = next((keyword.value for keyword in call.keywords if keyword.arg == name), None)
    return named or (call.args[position] if position is not None and position < len(call.args) else None)


def _ends_before(earlier: ast.expr, later: ast.expr) -> bool:
    return (earlier.end_lineno or 0, earlier.end_col_offset or 0) <= (later.lineno, later.col_offset)


def _range(*bounds: int) -> list[int]:
    if len(numbers := range(*bounds)) > _LONGEST_RANGE:
        raise UnknownValueError
    return list(numbers)


def _options_of(call: ast.Call) -> Iterator[tuple[str, ast.expr]]:
    """The names and the default of what `parser.add_argument` declares."""
    action = ast.unparse(argument(call, "action") or ast.Constant(None))
    implied = {"'store_true'": False, "'store_false'": True}.get(action)
    for flag in (each.value for each in call.args if isinstance(each, ast.Constant) and isinstance(each.value, str)):
        yield flag.lstrip("-").replace("-", "_"), argument(call, "default") or ast.Constant(implied)


def _names_bound_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.ImportFrom):
        return [alias.asname or alias.name for alias in statement.names]
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        return list(map(ast.unparse, statement.targets if isinstance(statement, ast.Assign) else [statement.target]))
    return []
