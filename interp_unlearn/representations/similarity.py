"""Principal axes, and the similarity of two models' activations on the same prompts (Xu et al., 2025)."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

Rows = Float[Tensor, "row d_model"]


def compute_principal_axes(rows: Rows, count: int) -> Float[Tensor, "axis d_model"]:
    """Compute the first `count` principal axes from the smaller Gram matrix, which is faster than an SVD."""
    centered = rows - rows.mean(0)
    is_wide = len(rows) < rows.shape[1]
    gram = centered @ centered.T if is_wide else centered.T @ centered
    top = torch.linalg.eigh(gram.double()).eigenvectors.flip(1)[:, :count].T.to(rows)
    return normalize(top @ centered, dim=-1) if is_wide else top


def cka(base: Rows, other: Rows) -> float:
    """Linear centered kernel alignment: 1 if the two differ by a rotation and a scale."""
    x, y = (rows.double() - rows.double().mean(0) for rows in (base, other))
    if len(x) == 1:
        return torch.nan
    if len(x) <= x.shape[1]:
        return float(torch.cosine_similarity((x @ x.T).flatten(), (y @ y.T).flatten(), dim=0))
    return float((x.T @ y).square().sum() / ((x.T @ x).norm() * (y.T @ y).norm()))


def pca_change(base: Rows, other: Rows) -> tuple[float, float]:
    """The absolute cosine of the first principal components, and how far the mean moved along the base's."""
    if len(base) == 1:  # one row has no principal component
        return torch.nan, torch.nan
    first, second = (compute_principal_axes(rows, 1)[0] for rows in (base, other))
    return abs(float(first @ second)), abs(float((other.mean(0) - base.mean(0)) @ first))
