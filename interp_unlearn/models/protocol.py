"""What this package uses of a TransformerLens model. No TransformerLens release has a type for both of its classes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor, nn

if TYPE_CHECKING:

    class ModelConfig(Protocol):
        """The part of `model.cfg` that both classes have."""

        n_layers: int
        n_heads: int
        n_ctx: int
        n_devices: int
        d_model: int
        d_vocab: int
        eps: float
        device: Any
        model_name: str
        original_architecture: str | None

    class Model(Protocol):
        """A `TransformerBridge` or a `HookedTransformer`."""

        cfg: ModelConfig
        tokenizer: Any
        training: bool
        hook_dict: Mapping[str, Any]
        embed: nn.Module
        blocks: Sequence[Any]
        ln_final: nn.Module
        W_E: Tensor
        W_U: Tensor
        b_U: Tensor

        def __call__(self, tokens: Tensor, **options: Any) -> Tensor: ...
        def hooks(self, fwd_hooks: Sequence[tuple[str, Callable[..., Any]]]) -> AbstractContextManager[Any]: ...
        def parameters(self) -> Iterator[nn.Parameter]: ...
        def modules(self) -> Iterator[nn.Module]: ...
        def named_children(self) -> Iterator[tuple[str, nn.Module]]: ...
        def train(self, mode: bool = True) -> "Model": ...
        def eval(self) -> "Model": ...

else:
    # `isinstance` with a protocol looks attributes up statically, and so does not see a module's submodules.
    Model = nn.Module
