"""A transformers model as training sees it: hidden states at the answers' positions, and logits from those."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import PreTrainedModel

from interp_unlearn.data.prompts import TokenizedExample
from interp_unlearn.errors import InputError
from interp_unlearn.inference.batching import Batch, can_pack, iter_batches
from interp_unlearn.models.backends import build_attention_mask
from interp_unlearn.models.verification import PROBE_TOKENS, compute_probe_logits, is_same_function

_BATCH_TOKENS = 4096
_MLP_OUTPUT_NAMES = ("mlp.down_proj", "mlp.c_proj", "mlp.fc2", "mlp.dense_4h_to_h", "mlp.fc_out", "fc2")
_ROW_WIDTH = 384  # a training batch then usually fits one row, with no padding


class _StopForward(Exception):
    """Ends a forward pass at the block that is read."""


class TrainableModel:
    """Runs a transformers model on answers only, in packed batches.

    Attributes:
        model: The model, in evaluation mode.
        head: Its unembedding module.
        blocks: Its transformer blocks.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model.eval()  # dropout would make the log-ratios of step 0 differ from zero
        self.head = model.get_output_embeddings()
        self._decoder = model.get_decoder()  # the text model, where there is a vision tower too
        self._config = model.config.get_text_config()
        layer_lists = (module for module in self._decoder.modules() if isinstance(module, nn.ModuleList))
        self.blocks = next(blocks for blocks in layer_lists if len(blocks) == self._config.num_hidden_layers)
        with torch.no_grad():
            example = TokenizedExample(PROBE_TOKENS[:1], (*PROBE_TOKENS[1:], 0), ())
            logits = self.compute_logits(self.compute_hidden_states([example])).cpu()
        if not is_same_function(logits, compute_probe_logits(model), model.dtype):
            raise InputError(f"Training does not support the logits of {model.config.model_type} models.")

    def get_mlp_output(self, block: int) -> Any:
        """Return the matrix through which a block's MLP writes to the residual stream."""
        if not 0 <= block < len(self.blocks):
            raise InputError(f"There is no block {block}: choose from 0 to {len(self.blocks) - 1}.")
        for name, module in self.blocks[block].named_modules():
            if name in _MLP_OUTPUT_NAMES:
                return module
        raise InputError(
            f"RMU and ROME do not support {self.model.config.model_type} models: "
            f"block {block} has no single MLP output matrix."
        )

    def compute_hidden_states(
        self, examples: Sequence[TokenizedExample], block: int | None = None
    ) -> Float[Tensor, "token d_model"]:
        """Return the states that predict each answer token, after the final norm or else after `block`."""
        last_module = self._decoder if block is None else self.blocks[block]
        return self._capture_answer_states(
            examples, last_module, lambda inputs, output: output if isinstance(output, Tensor) else output[0]
        )

    def compute_mlp_keys(self, examples: Sequence[TokenizedExample], block: int) -> Float[Tensor, "token d_mlp"]:
        """Return the input of a block's MLP output matrix at the same positions."""
        return self._capture_answer_states(examples, self.get_mlp_output(block), lambda inputs, output: inputs[0])

    def compute_logits(
        self, hidden: Float[Tensor, "token d_model"], head: nn.Module | None = None
    ) -> Float[Tensor, "token d_vocab"]:
        """Unembed final hidden states in float32, with `head` in place of the model's if it is given."""
        weight = self.head.weight
        logits = (head or self.head)(hidden.to(weight.device, weight.dtype)).float()
        # Cohere multiplies its logits, Granite divides them, and Gemma caps them.
        scale = (getattr(self._config, "logit_scale", None) or 1) / getattr(self._config, "logits_scaling", 1)
        logits = logits if scale == 1 else scale * logits
        cap = getattr(self._config, "final_logit_softcapping", None)
        return cap * torch.tanh(logits / cap) if cap else logits

    def _capture_answer_states(
        self, examples: Sequence[TokenizedExample], module: nn.Module, select_tensor: Callable
    ) -> Float[Tensor, "token width"]:
        inputs = [example.prompt + example.answer[:-1] for example in examples]
        is_packed = can_pack(self.model.config, max(map(len, inputs)))
        outputs = []
        paths = {}
        offset = 0
        for batch in iter_batches(inputs, _BATCH_TOKENS, "tree" if is_packed else "plain", _ROW_WIDTH):
            outputs.append(self._run_batch(batch, module, select_tensor))
            for sequence, row, slot in zip(batch.sequences, batch.rows, batch.slots, strict=True):
                paths[sequence] = offset + row * batch.tokens.shape[1] + batch.visible[row, slot].nonzero()[:, 0]
            offset += batch.tokens.numel()
        answer_slots = [
            paths[sequence][-len(example.answer) :] for sequence, example in zip(inputs, examples, strict=True)
        ]
        return torch.cat(outputs)[torch.cat(answer_slots)]

    def _run_batch(self, batch: Batch, module: nn.Module, select_tensor: Callable) -> Float[Tensor, "slot width"]:
        device = self.model.device
        captured = []

        def capture_and_stop(module: nn.Module, inputs: Any, output: Any) -> None:
            captured.append(select_tensor(inputs, output))
            raise _StopForward

        layout = {}
        if batch.packed:
            mask = build_attention_mask(batch.visible.to(device), self.model.dtype)
            layout = {"attention_mask": mask, "position_ids": batch.positions.to(device)}
        with module.register_forward_hook(capture_and_stop), suppress(_StopForward):
            self._decoder(batch.tokens.to(device), use_cache=False, **layout)
        return captured[0].flatten(0, -2)  # OPT's MLP has flattened its rows already


def add_lora_adapters(model: PreTrainedModel, rank: int, seed: int) -> Any:
    """Add seeded adapters of `rank` to every linear layer in place, and return the peft model."""
    from peft import LoraConfig, get_peft_model

    is_transposed = model.config.model_type == "gpt2"
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=is_transposed)
        return get_peft_model(model, config)
