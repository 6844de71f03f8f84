"""Values on a text's tokens, which the views color."""

from dataclasses import dataclass, field

import pandas as pd
from jaxtyping import Float
from torch import Tensor


@dataclass(frozen=True)
class TokenMap:
    """A value for each token, in each layer or head.

    Attributes:
        title: What the values are.
        tokens: Each token's text. One that ends in mid-character has none: the next token has it.
        rows: The rows' labels.
        values: The values.
        signed: Whether they can be negative, which selects the color scale.
        row_kind: "layer", "head" or "hook".
    """

    title: str
    tokens: list[str]
    rows: list[str]
    values: Float[Tensor, "row token"] = field(repr=False)
    signed: bool = True
    row_kind: str = "layer"

    def to_frame(self) -> pd.DataFrame:
        """Return the values, labelled by row and token."""
        return pd.DataFrame(self.values.numpy(), pd.Index(self.rows, name=self.row_kind), self.tokens)


@dataclass(frozen=True)
class AttentionPatterns:
    """The attention patterns of some heads.

    Attributes:
        title: Which heads they are.
        tokens: Each token's text.
        heads: The heads' labels.
        values: The attention weights.
    """

    title: str
    tokens: list[str]
    heads: list[str]
    values: Float[Tensor, "head query key"] = field(repr=False)
