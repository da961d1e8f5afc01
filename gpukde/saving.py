"""How the public classes are pickled: as a numbered format of public names and plain arrays."""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, ClassVar, Self

# Raise it when a state changes so that an older gpukde would misread it, and upgrade the older state in `migration`.
FORMAT = 2
_FORMAT_KEY, _STATE_KEY = "gpukde_format", "gpukde_state"


def _attributes(state: Any) -> dict[str, Any]:
    """Python's own state of an object, which is a pair if it has slots, as one new dictionary."""
    plain, slots = state if isinstance(state, tuple) else (state, None)
    return {**(plain or {}), **(slots or {})}


def stamped(attributes: dict[str, Any]) -> dict[str, Any]:
    return {_FORMAT_KEY: FORMAT, **attributes}


def read_format(saved: Any, cls: type) -> tuple[int, dict[str, Any]]:
    """The format of what was pickled, unless that is too new, and the rest of it."""
    attributes = _attributes(saved)
    if (found := attributes.pop(_FORMAT_KEY, 0)) > FORMAT:
        raise ValueError(
            f"this {cls.__name__} was saved in format {found} by a newer gpukde, and this one reads formats up to "
            f"{FORMAT}. Upgrade gpukde to load it."
        )
    return found, attributes


class Saved:
    """The base of the public classes. Each sets ``__module__ = "gpukde"``, so that pickles do not name its file.

    Attributes are pickled as they are, which serves public ones and whatever a user or a subclass adds. Those that
    `_unsaved` lists are left out: `_to_state` describes them in public terms, and `_from_state` builds them again.
    """

    _unsaved: ClassVar[tuple[str, ...]] = ()

    def _to_state(self) -> dict[str, Any]:
        return {}

    def _from_state(self, state: dict[str, Any]) -> None:
        """It is called, after the attributes are set, unless the state is empty."""

    def _set_attributes(self, attributes: dict[str, Any]) -> None:
        for name, value in attributes.items():
            # Unlike setattr, this reaches into a frozen dataclass.
            object.__setattr__(self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        attributes = _attributes(object.__getstate__(self))
        kept = {name: value for name, value in attributes.items() if name not in self._unsaved}
        return stamped({_STATE_KEY: self._to_state(), **kept})

    def __setstate__(self, saved: Any) -> None:
        found, attributes = read_format(saved, type(self))
        state = attributes.pop(_STATE_KEY) if found else _migration().upgrade(type(self), attributes)
        self._set_attributes(attributes)
        if state:
            self._from_state(state)

    def __copy__(self) -> Self:
        """A shallow copy shares what was prepared, on a GPU too."""
        twin = type(self).__new__(type(self))
        twin._set_attributes(_attributes(object.__getstate__(self)))
        return twin


def _migration() -> ModuleType:
    return importlib.import_module("gpukde.migration")


def former_names(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module that has lost a name which old pickles look for in it."""

    def find(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return _migration().former_name(module, name)

    return find


class _FormerModules:
    """Supplies the modules that old pickles name and that are gone. It is the last finder, so real modules win."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return _migration().former_module(name) if name.startswith("gpukde.") else None


sys.meta_path.append(_FormerModules())
