"""A tiny checkpoint of any model type that has a recipe. Each module here holds related ones."""

import importlib
import pkgutil

from tests.support.checkpoints.kit import RECIPES, write

__all__ = ["RECIPES", "build"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def build(folder, model_type):
    return write(folder, *RECIPES[model_type].parts(model_type))
