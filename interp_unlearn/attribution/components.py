"""Which heads and MLPs write the answer trace.

An anon-vector is the sum of what the embedding and each head and MLP contribute to it, so its cosine with
the answer's direction decomposes exactly.
"""

from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import pandas as pd
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from interp_unlearn.anonymization.dataset import AuditDataset
from interp_unlearn.errors import InputError
from interp_unlearn.inference.capture import capture_activations
from interp_unlearn.inference.engine import run_forward
from interp_unlearn.models.backends import ModelSignature
from interp_unlearn.models.heads import compute_head_outputs
from interp_unlearn.models.hooks import has_user_hooks, list_hook_names, list_pattern_hooks
from interp_unlearn.models.loading import get_checkpoint
from interp_unlearn.models.protocol import Model
from interp_unlearn.models.unembedding import Unembedding
from interp_unlearn.models.verification import PROBE_TOKENS, is_same_function
from interp_unlearn.progress import show_progress
from interp_unlearn.representations.distractors import compute_contrast_directions, select_distractors
from interp_unlearn.representations.vectors import iter_chunks

# How far the parts' contributions may miss the total cosine by rounding.
_FLOAT32_TOLERANCE = 1e-4
_HALF_TOLERANCE = 0.01
_CHUNK_QUESTIONS = 64


@dataclass(frozen=True)
class Components:
    """Each component's direct contribution to the anon-vectors' mean cosine with the answers.

    Attributes:
        layer: The layer that is decomposed. The blocks below it contribute.
        total: The mean cosine.
        embedding: The embedding's contribution.
        heads: Each head's.
        mlps: Each MLP's.
        by_question: Each question's cosine.
    """

    layer: int
    total: float
    embedding: float
    heads: Float[Tensor, "block head"] = field(repr=False)
    mlps: Float[Tensor, " block"] = field(repr=False)
    by_question: Float[Tensor, " question"] = field(repr=False)

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each component, the largest first.

        `head` is empty for an MLP, and `share` if `total` is not positive.
        """
        rows: list[tuple] = [("embedding", None, None, self.embedding)]
        for block, (heads, mlp) in enumerate(zip(self.heads.tolist(), self.mlps.tolist(), strict=True)):
            rows += [(f"head {block}.{head}", block, head, value) for head, value in enumerate(heads)]
            rows.append((f"MLP {block}", block, None, mlp))
        table = pd.DataFrame(rows, columns=["component", "block", "head", "contribution"])
        table["share"] = table.contribution / self.total if self.total > 0 else None
        table = table.astype({"block": "Int64", "head": "Int64"})
        return table.sort_values("contribution", ascending=False, ignore_index=True)


def check_decomposable(model: Model) -> None:
    """Raise `InputError` unless the last block's update is the sum of its heads' and its MLP's outputs."""
    get_checkpoint(model).check_unquantized("Attribution to heads")
    if len(list_pattern_hooks(model)) < model.cfg.n_layers:
        raise _build_architecture_error(model)
    if has_user_hooks(model):
        return  # a hook may break the sum at this block and not below the layer that is split
    block = model.cfg.n_layers - 1
    sites = ("hook_resid_pre", "hook_resid_post", "hook_mlp_out", "attn.hook_z")
    resid_pre, resid_post, mlp, z = capture_activations(
        model, PROBE_TOKENS, [f"blocks.{block}.{site}" for site in sites]
    ).values()
    total = resid_pre + mlp + compute_head_outputs(model, block, z.flatten(1)).sum(1)
    # A difference between positions cancels the biases. The first position's activation is often huge.
    if not is_same_function(total[1:].diff(dim=0), resid_post[1:].diff(dim=0), model.W_U.dtype):
        raise _build_architecture_error(model)


def _build_architecture_error(model: Model) -> InputError:
    architecture = ModelSignature.from_model(model).architecture
    return InputError(f"`attribute` does not support {architecture}: its blocks are not a sum of heads and an MLP.")


def compute_components(
    model: Model, dataset: AuditDataset, layer: int | None
) -> tuple[Components, Float[Tensor, "layer d_model"]]:
    """Decompose `layer`, by default where the cosine peaks. Also return the concept's direction at every layer."""
    unembedding = Unembedding(model)
    d_model = model.cfg.d_model
    sites = [list_hook_names(model, site) for site in ("resid", "mlp_out", "blocks.*.attn.hook_z")]
    hooks = list(chain.from_iterable(sites))
    options = select_distractors(dataset, unembedding)
    answers = torch.stack([compute_contrast_directions(unembedding, tokens[0])[0] for tokens in options])
    variant_counts = [len(item.prompts) for item in dataset.items]
    chunk_results: list[tuple[Tensor, ...]] = []
    with show_progress("Heads and MLPs", sum(variant_counts)) as advance:
        for chunk in iter_chunks(variant_counts, len(hooks) * d_model, _CHUNK_QUESTIONS):
            prompts = [prompt for item in dataset.items[chunk] for prompt in item.answer_prompts]
            activations = run_forward(model, prompts, hooks, advance=advance).activations
            resid, mlp_out, z = activations.split(list(map(len, sites)), dim=1)
            contrast = partial(_subtract_twin_mean, variant_counts=variant_counts[chunk])
            project = partial(_project_on_answers, answers=answers[chunk])
            resid_vectors = contrast(resid[..., :d_model])
            head_projections = [
                project(contrast(compute_head_outputs(model, block, z[:, block])))
                for block in range(model.cfg.n_layers)
            ]
            chunk_results.append(
                (
                    project(resid_vectors),
                    project(contrast(mlp_out[..., :d_model])),
                    torch.stack(head_projections, 1),
                    unembedding.center_activations(resid_vectors).norm(dim=-1),
                    normalize(resid_vectors, dim=-1).sum(0)[None],
                )
            )
    by_layer, by_mlp, by_head, norms, direction_sums = (
        torch.cat(chunks).cpu() for chunks in zip(*chunk_results, strict=True)
    )

    inverse_norms = torch.where(norms > 0, 1 / norms, 0)
    if layer is None:
        layer = 1 + int((by_layer * inverse_norms).mean(0)[1:].argmax())
    weights = inverse_norms[:, layer] / len(inverse_norms)
    components = Components(
        layer=layer,
        total=float(weights @ by_layer[:, layer]),
        embedding=float(weights @ by_layer[:, 0]),
        heads=einsum(weights, by_head, "question, question block head -> block head")[:layer],
        mlps=(weights @ by_mlp)[:layer],
        by_question=by_layer[:, layer] * inverse_norms[:, layer],
    )
    residual = components.total - components.embedding - components.heads.sum() - components.mlps.sum()
    if residual.abs() > (_FLOAT32_TOLERANCE if model.W_U.dtype == torch.float32 else _HALF_TOLERANCE):
        if not has_user_hooks(model):
            raise _build_architecture_error(model)
        raise InputError("The heads and MLPs do not sum to the residual stream. Does a hook edit it directly?")
    return components, normalize(direction_sums.sum(0), dim=-1)


def _subtract_twin_mean(
    activations: Float[Tensor, "text part d_model"], variant_counts: list[int]
) -> Float[Tensor, "question part d_model"]:
    return torch.stack([(variants[0] - variants[1:]).mean(0) for variants in activations.split(variant_counts)])


def _project_on_answers(
    vectors: Float[Tensor, "question part d_model"], answers: Float[Tensor, "question d_model"]
) -> Float[Tensor, "question part"]:
    return einsum(vectors, answers, "question part d_model, question d_model -> question part")
