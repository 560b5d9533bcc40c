"""Finding a class that registers itself when its module is imported."""

import pkgutil
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType

from bridgematch.errors import lookup_option


def find_registered_class[T](
    category: str, name: object, registry: Mapping[str, T], package: ModuleType
) -> T:
    """Look up a name, importing the modules of a package until one of them registers it.

    Only the package's own files are imported. `name` never becomes part of a module path.

    Args:
        category: What the names denote, for the error message.
        name: The name to look up, which may come from a user or a file.
        registry: The classes by name, to which importing a module adds.
        package: The package that defines the classes.

    Returns:
        The registered class.
    """
    modules = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    while not (isinstance(name, str) and name in registry) and (module := next(modules, None)):
        import_module(module.name)
    return lookup_option(category, name, registry)
