"""Drafters: what they share, and in `methods/` each kind of them."""

import importlib
import pkgutil

from autodeploy.factories.drafters import methods


def import_methods() -> None:
    for module in pkgutil.walk_packages(methods.__path__, f"{methods.__name__}."):
        importlib.import_module(module.name)


import_methods()
