"""`show`: views side by side on one colour scale, for a notebook or a file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from interp_unlearn.attribution.attribute import Attribution
from interp_unlearn.attribution.maps import AttentionPatterns, TokenMap
from interp_unlearn.errors import InputError
from interp_unlearn.files import write_file
from interp_unlearn.visualization.pages import render_template

Viewable = Attribution | TokenMap | AttentionPatterns


@dataclass(frozen=True)
class View:
    """A page of token-level results. It displays in Jupyter, and `+` concatenates two.

    Attributes:
        sections: Each has results of one type by name, which are shown side by side.
    """

    sections: list[Mapping[str, Viewable]]

    def __add__(self, other: "View") -> "View":
        return View(self.sections + other.sections)

    def __repr__(self) -> str:
        return f"View of {len(self.sections)} section(s)"

    def page(self) -> str:
        """Return a self-contained HTML document."""
        return render_template("view", sections=self._list_typed_sections(), is_document=True)

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write `page()` to the file `path`. An existing file is replaced only with `overwrite`."""
        write_file(Path(path).expanduser(), self.page().encode(), overwrite)

    def _repr_html_(self) -> str:
        return render_template("view", sections=self._list_typed_sections(), is_document=False)

    def _list_typed_sections(self) -> list[tuple[str, Mapping[str, Viewable]]]:
        return [(type(next(iter(section.values()))).__name__, section) for section in self.sections]


def show(view: Viewable | None = None, /, **named: Viewable) -> View:
    """Show results side by side on one colour scale, as in `show(original=before, unlearned=after)`.

    Args:
        view: One result of `attribute` or `look`.
        **named: Several of one type, by name.

    Returns:
        The page.
    """
    views = ({} if view is None else {"": view}) | named
    kinds = {type(entry) for entry in views.values()}
    if len(kinds) != 1 or not issubclass(kinds.pop(), Viewable):
        raise InputError("`show` takes results of `attribute`, or of `look`, all of one kind.")
    if len({tuple(entry.rows) for entry in views.values() if isinstance(entry, TokenMap)}) > 1:
        raise InputError("These views have different layers or heads, so one selector cannot serve them.")
    if (
        len(
            {
                tuple(attribution.question for attribution in entry.tokens)
                for entry in views.values()
                if isinstance(entry, Attribution)
            }
        )
        > 1
    ):
        raise InputError("These results attribute different questions. Compute the second with `show=first.shown`.")
    return View([views])
