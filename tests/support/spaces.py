"""Sweep files read as far as their space, with no data loaded."""

from textwrap import dedent

from hpo.config.building import build_space
from hpo.models.architectures import declarations_of
from hpo.models.sizes import size_of
from hpo.sweep.plan import read_sweep
from hpo.vision.schema import parameter_schema
from tests.support.training import card

DATA = "data: {dataset: fashion_mnist_sample}\n"


def space_of(text, folder, *overrides):
    """`text` starts on line 2 of `sweep.yaml`."""
    (file := folder / "sweep.yaml").write_text(DATA + dedent(text).lstrip("\n"))
    return space_for(*read_sweep(file, overrides))


def space_for(document, settings):
    def measure(config, quantity):
        return getattr(size_of(card(**config)), quantity)

    schema = parameter_schema(document, settings, describe=declarations_of, image_size=28, measure=measure)
    return build_space(document, settings, schema)
