"""Users' own builders: `nets.py:build` and `package.module:build`."""

import inspect
import sys
import types
import typing
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from torch import nn

from hpo.core.errors import InputError
from hpo.core.hyperparameter import REQUIRED, UNSET, Config, Declarations, Hyperparameter, declare
from hpo.core.source_importer import importer_of
from hpo.core.user_code import load_callable
from hpo.models.card import ModelAssets, builder_file
from hpo.vision.hyperparameters import OPTIMIZERS, TRAINING

_SUPPLIED = {"image_size", "channels", "num_classes", "lr", "weight_decay", *TRAINING}
"""Every trial has a value for these, so a builder that names one does not declare it."""
_OPTIMIZERS_ONLY = {name for declared in OPTIMIZERS.values() for name in declared} - _SUPPLIED
_PLAIN = (int, float, bool, str, list)


def load(model: str, assets: ModelAssets) -> Callable[..., nn.Module]:
    file, code = builder_file(model), assets.code[model]
    name, source = (PurePath(file.name), code.files[file.name]) if file else (None, None)
    importer, module_name = importer_of(code), f"hpo_user_code_{code.digest}"
    with importer.active():
        folders = map(str, code.folders)
        return load_callable(model, folders, name, source, module_name=module_name, builtins=importer.builtins)


def build(model: str, assets: ModelAssets, arguments: Config) -> nn.Module:
    """Calls the builder with those of `arguments` that its signature names."""
    builder = load(model, assets)
    with importer_of(assets.code[model]).active():
        network = builder(**{name: arguments[name] for name in _named(builder) if name in arguments})
    if not isinstance(network, nn.Module):
        raise TypeError(f"{model} returned {type(network).__name__}; it must return a torch.nn.Module.")
    return network


def declarations_of(model: str, assets: ModelAssets) -> Declarations:
    """The builder's arguments, typed by their annotations or else by their defaults."""
    builder = load(model, assets)
    if shared := [name for name in _named(builder) if name in _OPTIMIZERS_ONLY]:
        raise InputError(f"{model} takes '{shared[0]}', which is the name of an optimizer's setting. Rename it.")
    with importer_of(assets.code[model]).active():
        namespace = vars(sys.modules[builder.__module__]) if builder.__module__ in sys.modules else {}
    return declare(
        *(_declare(argument, namespace) for name, argument in _named(builder).items() if name not in _SUPPLIED)
    )


def _named(builder: Callable[..., nn.Module]) -> dict[str, inspect.Parameter]:
    return {
        name: argument
        for name, argument in inspect.signature(builder).parameters.items()
        if argument.kind in (argument.POSITIONAL_OR_KEYWORD, argument.KEYWORD_ONLY)
    }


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
