"""The hyperparameters of a user's builder, which are its arguments."""

import inspect
import sys
import types
import typing
from typing import Any

from hpo.core.errors import InputError
from hpo.core.hyperparameter import REQUIRED, UNSET, Declarations, Hyperparameter, declare
from hpo.models.builders import load, named_arguments
from hpo.models.card import ModelAssets
from hpo.training.hyperparameters import OPTIMIZERS, TRAINING
from hpo.user_code.source_importer import importer_of

_SUPPLIED = {"image_size", "channels", "num_classes", "lr", "weight_decay", *TRAINING}
"""Every trial has a value for these, so a builder that names one does not declare it."""
_OPTIMIZERS_ONLY = {name for declared in OPTIMIZERS.values() for name in declared} - _SUPPLIED
_PLAIN = (int, float, bool, str, list)


def declarations_of(model: str, assets: ModelAssets) -> Declarations:
    """The builder's arguments, typed by their annotations or else by their defaults."""
    builder = load(model, assets)
    if shared := [name for name in named_arguments(builder) if name in _OPTIMIZERS_ONLY]:
        raise InputError(f"{model} takes '{shared[0]}', which is the name of an optimizer's setting. Rename it.")
    with importer_of(assets.code[model]).active():
        namespace = vars(sys.modules[builder.__module__]) if builder.__module__ in sys.modules else {}
    return declare(
        *(_declare(argument, namespace) for name, argument in named_arguments(builder).items() if name not in _SUPPLIED)
    )


def _declare(argument: inspect.Parameter, namespace: dict[str, Any]) -> Hyperparameter:
    try:  # One at a time, so that an annotation that cannot be resolved does not cost the others.
        hint = typing.get_type_hints(types.SimpleNamespace(__annotations__={"it": argument.annotation}), namespace)[
            "it"
        ]
    except (NameError, AttributeError, SyntaxError, TypeError):
        hint = argument.empty
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    members = typing.get_args(hint) if is_union else (hint,)
    hint, *others = [member for member in members if member is not types.NoneType] or [argument.empty]
    if {hint, *others} == {int, float}:
        hint, others = float, []
    kind = typing.get_origin(hint) or hint
    if hint is argument.empty and isinstance(argument.default, float | bool):
        # An integer default says little: `dropout=0` is as likely as `depth=2`.
        kind = type(argument.default)
    if argument.default is argument.empty:
        default = REQUIRED
    else:
        default = argument.default if isinstance(argument.default, (*_PLAIN, types.NoneType)) else UNSET
    return Hyperparameter(
        argument.name,
        kind if kind in _PLAIN and not others else None,
        default,
        choices=typing.get_args(hint) if kind is typing.Literal else (),
        optional=types.NoneType in members,
    )
