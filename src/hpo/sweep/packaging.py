"""What a submitted sweep takes along: the sweep file, its builders, and what those import from beside them."""

import os
from contextlib import suppress
from modulefinder import ModuleFinder
from pathlib import Path

from hpo.config.building import possible_values
from hpo.config.document import Document
from hpo.config.settings import Settings
from hpo.models.architectures import is_builder
from hpo.models.card import builder_file


def pack(file: Path, document: Document, settings: Settings) -> tuple[dict[Path, bytes], Path]:
    """Returns the contents by relative path, and the sweep file's path among them."""
    for key in ("path", "root"):
        if (place := getattr(settings.data, key)) and not place.startswith(("/", "~")):
            raise document.error(("data", key), "Images are not uploaded. Give their absolute path on the head.")

    sweep_file = Path(os.path.normpath(file.absolute()))
    placed = [sweep_file]
    imported: dict[Path, Path] = {}
    for model in filter(is_builder, possible_values(document, settings, "model")):
        builder = builder_file(model)
        if builder and str(builder).startswith(("/", "~")):
            continue  # A path on the head, as the images' is.
        if builder:
            placed.append(path := Path(os.path.normpath(sweep_file.parent / builder)))
            if not path.is_file():
                raise document.error(("parameters", "model"), f"There is no {path}. Give it relative to this file.")
        for folder in {sweep_file.parent, path.parent} if builder else {sweep_file.parent}:
            imported |= _imports(path if builder else model.rpartition(":")[0], folder)

    # Imports go to the top, which is on the import path of every node.
    top = Path(os.path.commonpath([path.parent for path in placed]))
    sources = imported | {path.relative_to(top): path for path in placed}
    return {name: source.read_bytes() for name, source in sources.items()}, sweep_file.relative_to(top)


def _imports(start: Path | str, folder: Path) -> dict[Path, Path]:
    """The modules in `folder` that a file or module imports, found without running it."""
    finder = ModuleFinder([str(folder)])
    with suppress(ImportError, SyntaxError):  # It is installed on the head, or the head will say what is wrong.
        if isinstance(start, Path):
            finder.run_script(str(start))
        else:
            finder.import_hook(start)
    files = (getattr(module, "__file__", None) for name, module in finder.modules.items() if name != "__main__")
    return {Path(file).relative_to(folder): Path(file) for file in files if file}
