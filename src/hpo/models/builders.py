"""Users' own builders: `nets.py:build` and `package.module:build`."""

import inspect
from collections.abc import Callable
from pathlib import PurePath

from torch import nn

from hpo.core.hyperparameter import Config
from hpo.models.card import ModelAssets, builder_file
from hpo.user_code.loading import load_callable
from hpo.user_code.source_importer import importer_of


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
        network = builder(**{name: arguments[name] for name in named_arguments(builder) if name in arguments})
    if not isinstance(network, nn.Module):
        raise TypeError(f"{model} returned {type(network).__name__}; it must return a torch.nn.Module.")
    return network


def named_arguments(builder: Callable[..., nn.Module]) -> dict[str, inspect.Parameter]:
    return {
        name: argument
        for name, argument in inspect.signature(builder).parameters.items()
        if argument.kind in (argument.POSITIONAL_OR_KEYWORD, argument.KEYWORD_ONLY)
    }
