"""What this package keeps about one loaded model."""

from dataclasses import dataclass, field
from typing import Any

from jaxtyping import Float
from torch import Tensor
from transformers import AutoTokenizer

from interp_unlearn.data.prompts import Tokens
from interp_unlearn.errors import InputError
from interp_unlearn.models.backends import get_hf_config
from interp_unlearn.models.checkpoints import Checkpoint
from interp_unlearn.models.protocol import Model

_ATTRIBUTE = "interp_unlearn_state"


@dataclass
class ActivationCache:
    """The results of earlier forward passes, for one choice of hooks and pooling.

    Attributes:
        activations: Each sequence's pooled activations, on the CPU.
        continuations: Each sequence's greedy continuation.
    """

    activations: dict[Tokens, Float[Tensor, "hook width"]] = field(default_factory=dict)
    continuations: dict[Tokens, Tokens] = field(default_factory=dict)


@dataclass
class ModelState:
    """A model carries this as an attribute, because the public functions take the bare TransformerLens model.

    Attributes:
        checkpoint: Where the model came from.
        loaded_checksum: The checksum of a HookedTransformer's weights as they were loaded, to detect edits.
        max_batch_tokens: The batch size to which running out of memory has reduced the default.
        activation_caches: Inside `reuse_activations`, a cache for each choice of hooks and pooling.
    """

    checkpoint: Checkpoint | None = None
    loaded_checksum: int | None = None
    max_batch_tokens: int | None = None
    activation_caches: dict[Any, ActivationCache] | None = None


def get_state(model: Model) -> ModelState:
    """Return the model's state. A model that the user built gets an empty one on first use."""
    return vars(model).setdefault(_ATTRIBUTE, ModelState())


def infer_checkpoint(model: Model) -> Checkpoint:
    """Describe a model that the user built, whose weights may be saved nowhere."""
    if model.tokenizer is None:
        raise InputError("This model has no tokenizer. Give it one with `model.set_tokenizer`.")
    # TransformerLens makes its tokenizer add a BOS token that the model's own may not.
    path = model.tokenizer.name_or_path
    tokenizer: Any = AutoTokenizer.from_pretrained(path) if path else model.tokenizer
    tokenizer.chat_template = model.tokenizer.chat_template
    return Checkpoint(name=model.cfg.model_name, config=get_hf_config(model), tokenizer=tokenizer, on_disk=False)
