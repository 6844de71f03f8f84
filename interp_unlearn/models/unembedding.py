"""Directions in the residual stream that raise a token's logit."""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from interp_unlearn.models.backends import get_compute_device
from interp_unlearn.models.protocol import Model

_VOCABULARY_BLOCK = 4096  # tokens at a time, so that the unembedding is never copied whole
# Adding 1 to every input coordinate changes an RMSNorm's output by about 70%, and a LayerNorm's by 1% of rounding.
_LAYER_NORM_TOLERANCE = 0.05


class Unembedding:
    """A model's unembedding matrix, times the gain of its final norm."""

    @torch.no_grad()
    def __init__(self, model: Model) -> None:
        self._weight = model.W_U.detach().T
        self._compute_device = get_compute_device(model)
        # Norms store their gain in different ways (Gemma adds 1, and folding removes it), so measure it.
        signs = torch.ones_like(self._weight[0])
        signs[::2] = -1
        norm_device = next(model.ln_final.parameters(), signs).device
        inputs = torch.stack([signs, -signs, signs + 1]).to(norm_device)
        positive, negative, shifted = model.ln_final(inputs[None])[0].float()
        self._gain = ((positive - negative) / 2).to(signs.device) * signs
        self._is_layer_norm = bool((shifted - positive).norm() < _LAYER_NORM_TOLERANCE * positive.norm())

    def center_activations(self, vectors: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        """Subtract the mean over coordinates if the final norm does: a LayerNorm does, and an RMSNorm does not."""
        return vectors - vectors.mean(-1, keepdim=True) if self._is_layer_norm else vectors

    def get_token_directions(self, tokens: Sequence[int]) -> Float[Tensor, "token d_model"]:
        """Return the direction that raises each token's logit."""
        return self.center_activations(self._weight[list(tokens)] * self._gain).to(self._compute_device)

    def find_nearest_tokens(self, tokens: Sequence[int], count: int) -> list[list[int]]:
        """For each token, list the `count` others whose centered directions have the highest cosine with its own."""
        center = sum(block.sum(0) for block in self._iter_blocks()) / len(self._weight)
        queries = self.get_token_directions(tokens).to(self._gain.device) - center
        best_scores = queries.new_empty(len(queries), 0)
        best_tokens = queries.new_empty(len(queries), 0, dtype=torch.long)
        for block_index, block in enumerate(self._iter_blocks()):
            top = (queries @ normalize(block - center, dim=-1).T).topk(min(count + 1, len(block)))
            best_scores, indices = torch.cat([best_scores, top.values], 1).topk(count + 1)
            best_tokens = torch.cat([best_tokens, top.indices + block_index * _VOCABULARY_BLOCK], 1).gather(1, indices)
        return best_tokens[:, 1:].tolist()

    def _iter_blocks(self) -> Iterator[Float[Tensor, "token d_model"]]:
        return (self.center_activations(block * self._gain) for block in self._weight.split(_VOCABULARY_BLOCK))
