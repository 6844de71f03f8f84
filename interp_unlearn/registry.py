"""Look up methods and probes by name. Each is one module, which is imported on first use."""

import pkgutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import cast

from interp_unlearn.errors import InputError


@dataclass(frozen=True)
class Registration:
    """The explicit names of a registered class, so that renaming the class changes nothing that is stored."""

    name: str
    label: str


def get_registration(plugin: object) -> Registration | None:
    """Return the registration of the object's own class. A subclass does not inherit it."""
    return vars(type(plugin)).get("_registration")


def list_plugin_names(package: str) -> list[str]:
    """List the names that the modules of `package` register, without importing it: `npo_kl.py` has "npo-kl"."""
    directory = Path(__file__).parent.joinpath(*package.split(".")[1:])
    return [module.name.replace("_", "-") for module in pkgutil.iter_modules([directory]) if module.name != "base"]


class Registry[Entry](Mapping[str, Entry]):
    """Maps lower-case names to the entries that the modules of one package register.

    Args:
        kind: What an entry is, for error messages.
        package: The package that has one module for each entry, named after it.
    """

    def __init__(self, kind: str, package: str) -> None:
        self._kind = kind
        self._package = package
        self._entries: dict[str, Entry] = {}

    def register[Class: type](self, name: str, label: str | None = None) -> Callable[[Class], Class]:
        """Return a decorator that registers a dataclass.

        Args:
            name: What users type. The module must be named after it, with underscores for hyphens.
            label: What stored results and study hashes call it. The default is `name`.
        """

        def add_entry(entry: Class) -> Class:
            entry._registration = Registration(name, label or name)  # type: ignore[attr-defined]
            self._entries[name] = cast(Entry, entry)
            return entry

        return add_entry

    def get_entry(self, name: str) -> Entry:
        """Return the entry for a name in any letter case. Raise `InputError` if there is none."""
        if name.lower() not in self:
            raise InputError(f"Unknown {self._kind} {name!r}. Choose from {', '.join(self)}.")
        return self[name.lower()]

    def __getitem__(self, name: str) -> Entry:
        if name in list_plugin_names(self._package):
            import_module(f"{self._package}.{name.replace('-', '_')}")
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*list_plugin_names(self._package), *self._entries]))

    def __len__(self) -> int:
        return sum(1 for _ in self)
