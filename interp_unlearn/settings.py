"""Validate settings, override them from text, and format them for stored results."""

import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from numbers import Integral, Real
from typing import Any, get_origin

from pydantic import TypeAdapter, ValidationError

from interp_unlearn.errors import InputError
from interp_unlearn.registry import get_registration

MAX_SEED = 2**32


def check_seed(seed: Any) -> None:
    """Raise `InputError` unless every random generator accepts `seed`."""
    if not isinstance(seed, int) or not 0 <= seed <= MAX_SEED:
        raise InputError(f"seed must be an int from 0 to {MAX_SEED}, not {seed!r}.")


def check_positive(name: str, value: Any, *, integer: bool = False, allow_zero: bool = False) -> None:
    """Raise `InputError` unless the setting `name` is a finite number above zero."""
    is_number = isinstance(value, Integral if integer else Real) and math.isfinite(value)
    if not is_number or value < 0 or (value == 0 and not allow_zero):
        kind = "an integer" if integer else "a finite number"
        raise InputError(f"{name} must be {kind} {'of zero or more' if allow_zero else 'above zero'}, not {value!r}.")


def apply_overrides(original: Any, settings: Mapping[str, Any]) -> Any:
    """Return a copy of the dataclass `original` with `settings` parsed to its fields' types."""
    types: dict[str, Any] = {field.name: field.type for field in fields(original)} if is_dataclass(original) else {}
    for name, value in settings.items():
        if name not in types:
            raise InputError(f"{get_label(original)} has no setting {name!r}. It has: {', '.join(types) or 'none'}.")
        is_list = isinstance(value, str) and get_origin(types[name]) is tuple
        try:
            parsed = TypeAdapter(types[name]).validate_python(value.split(",") if is_list else value)
        except ValidationError as error:
            raise InputError(f"{name}={value}: {error.errors()[0]['msg']}.") from None
        original = replace(original, **{name: parsed})
    return original


def format_settings(label: str, settings: Mapping[str, Any]) -> str:
    """Format `LABEL(name=value, ...)`. Stored results and study hashes contain this text, so it must not change."""
    return f"{label}({', '.join(f'{name}={value!r}' for name, value in settings.items())})"


def describe_settings(plugin: Any) -> str:
    """Format a method or a probe as results store it."""
    if get_registration(plugin):
        return format_settings(get_label(plugin), {field.name: getattr(plugin, field.name) for field in fields(plugin)})
    if type(plugin).__repr__ is not object.__repr__:
        return repr(plugin)  # the user's own description
    attributes = getattr(plugin, "__dict__", {})
    scalars = {name: value for name, value in attributes.items() if isinstance(value, str | int | float)}
    return format_settings(get_label(plugin), scalars)


def get_label(plugin: Any) -> str:
    """Return the registered label of a method or a probe. One that is not registered has only its class's name."""
    registration = get_registration(plugin)
    return registration.label if registration else type(plugin).__name__
