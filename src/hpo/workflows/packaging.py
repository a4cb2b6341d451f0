"""The files that a submitted sweep takes along: the sweep file, the code that it names, and that code's imports."""

import os
from collections.abc import Iterator
from pathlib import Path

from hpo.command.task import python_program
from hpo.config.building import possible_values
from hpo.config.document import Document, Key
from hpo.config.settings import SAMPLERS, Settings
from hpo.models.architectures import is_builder
from hpo.training.hyperparameters import TRAINING
from hpo.user_code.loading import file_of, local_imports


def pack(file: Path, document: Document, settings: Settings) -> tuple[dict[Path, bytes], Path]:
    """Returns the content of each file by its relative path, and the sweep file's path among those."""
    data = settings.data
    places = [(name, getattr(data, name, None)) for name in ("root", "leave_out", "relabel")]
    places += [("path", each.first_path) for each in (data, *data.further_sources())] if data else []
    for name, place in places:
        if place and not place.startswith(("/", "~")):
            raise document.error(("data", name), "Images are not uploaded. Give their absolute path on the head.")

    sweep_file = Path(os.path.normpath(file.absolute()))
    placed = [sweep_file]
    imported: dict[Path, Path] = {}
    for key, reference in _references(document, settings):
        named = file_of(reference)
        if named is None:
            imported |= local_imports(reference.rpartition(":")[0], sweep_file.parent)
        elif not str(named).startswith(("/", "~")):  # An absolute path is one on the head, as the images' is.
            placed.append(path := Path(os.path.normpath(sweep_file.parent / named)))
            if not path.is_file():
                raise document.error(key, f"There is no {path}. Give it relative to this file.")
            imported |= local_imports(path, path.parent, sweep_file.parent)

    # Imports go to the top, which is on the import path of every node.
    top = Path(os.path.commonpath([path.parent for path in placed]))
    sources = imported | {path.relative_to(top): path for path in placed}
    return {name: source.read_bytes() for name, source in sources.items()}, sweep_file.relative_to(top)


def _references(document: Document, settings: Settings) -> Iterator[tuple[Key, str]]:
    """Each `file.py:name` or `module:name` in the sweep file, with its key."""
    if settings.train:
        yield ("train",), settings.train
    elif settings.command:
        if program := python_program(settings.command, document.folder):
            yield ("command",), program
    else:
        models = possible_values(document, settings, TRAINING["model"])
        yield from ((("parameters", "model"), model) for model in models if is_builder(model))
    if document.parameters_from:
        yield ("parameters",), document.parameters_from
    if settings.search.sampler not in SAMPLERS:
        yield ("search", "sampler"), settings.search.sampler
