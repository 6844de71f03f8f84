"""Find a Hugging Face checkpoint, validate it, and load it with transformers."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedModel
from transformers.utils import cached_file, extract_commit_hash

from interp_unlearn.errors import InputError
from interp_unlearn.models.adapters import merge_lora_adapter
from interp_unlearn.models.devices import parse_dtype, translate_oom_error
from interp_unlearn.progress import console

# The key in `config.json` under which a checkpoint stores the template that it was trained with.
TEMPLATE_KEY = "interp_unlearn_template"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_QUIET = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}


@dataclass(frozen=True)
class Checkpoint:
    """Everything about a model but its weights: enough to validate a job before they are loaded.

    Attributes:
        name: The hub name or the directory.
        config: The transformers configuration. None for a `HookedTransformer` that the user built.
        tokenizer: The model's own tokenizer, without the BOS token that TransformerLens adds.
        revision: The commit of a hub model.
        trust_remote_code: Whether to run the model's own code.
        on_disk: False for a model that the user built, which cannot be reloaded.
        lora_base: For a LoRA adapter, its base model.
        lora_base_revision: The commit of that base model.
        eos_token_ids: The tokens at which transformers stops generating.
        token_counts: A cache of each substitute name's token count.
    """

    name: str
    config: Any
    tokenizer: Any
    revision: str | None = None
    trust_remote_code: bool = False
    on_disk: bool = True
    lora_base: str | None = None
    lora_base_revision: str | None = None
    eos_token_ids: tuple[int, ...] = ()
    token_counts: dict[str, int] = field(default_factory=dict, compare=False, repr=False)

    @property
    def template(self) -> str | None:
        """The prompt template that `unlearn` trained it with, if any."""
        return getattr(self.config, TEMPLATE_KEY, None)

    @property
    def quantization(self) -> str | None:
        """The name of the method that the weights are quantized with, if any."""
        configs = () if self.config is None else (self.config, self.config.get_text_config())
        for settings in filter(None, (getattr(config, "quantization_config", None) for config in configs)):
            return str((settings if isinstance(settings, dict) else settings.to_dict()).get("quant_method", "unknown"))
        return None

    def check_unquantized(self, operation: str) -> None:
        """Raise `InputError` if the weights are quantized. `operation` names what cannot use them."""
        if self.quantization:
            name = self.lora_base or self.name
            raise InputError(
                f"{operation} needs full-precision weights, but {name} is quantized ({self.quantization}). "
                "Use the checkpoint that it was quantized from."
            )

    def load(
        self, dtype: str | torch.dtype, device: torch.device, n_devices: int = 1, **options: Any
    ) -> PreTrainedModel:
        """Load the transformers model on `device`, or over the first `n_devices` GPUs, with transformers' `options`."""
        placement: dict[str, Any] = {"device_map": device}
        if n_devices > 1:
            free_bytes = {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in range(n_devices)}
            placement = {"device_map": "balanced", "max_memory": free_bytes}
        with translate_load_errors(self.name), translate_oom_error():
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                self.lora_base or self.name,
                revision=self.lora_base_revision if self.lora_base else self.revision,
                trust_remote_code=self.trust_remote_code,
                dtype=parse_dtype(dtype),
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that they are reported, and refused below
                **placement,
                **options,
            )
        model, report = loaded
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"{self.name} lacks {len(missing)} weights, such as {missing[0]}. Save it again.")
        if mismatches := sorted(report["mismatched_keys"]):
            raise InputError(
                f"In {self.name}, {mismatches[0][0]} has another shape than config.json says. Save it again."
            )
        with translate_load_errors(self.name):
            return merge_lora_adapter(model, self.name, self.revision) if self.lora_base else model


def open_checkpoint(
    name: str | Path,
    revision: str | None = None,
    trust_remote_code: bool = False,
    *,
    tokenizer: str | Path | None = None,
    lora_base: str | Path | None = None,
) -> Checkpoint:
    """Validate a checkpoint, and load all of it but its weights. The parameters are those of `load_model`."""
    location = _resolve_checkpoint_path(name, revision)
    with translate_load_errors(location):
        commit = resolve_commit(location, revision)
        adapter_config = cached_file(location, "adapter_config.json", revision=commit, **_QUIET)
        if lora_base and not adapter_config:
            raise InputError(f"{name} is not a LoRA adapter. Omit `lora_base`.")
        base, base_commit = (
            _resolve_adapter_base(location, adapter_config, lora_base) if adapter_config else (None, None)
        )
        weights_source, weights_commit = (base, base_commit) if base else (location, commit)
        config = AutoConfig.from_pretrained(
            weights_source, revision=weights_commit, trust_remote_code=trust_remote_code
        )
        eos_token_ids = _load_eos_token_ids(weights_source, weights_commit, config)

        # A Trainer keeps the tokenizer beside its checkpoint directories, and an adapter may rely on its base's.
        parent = str(Path(location).resolve().parent) if Path(location).name.startswith("checkpoint-") else None
        candidates = [(location, commit), (parent, None), (base, base_commit)]
        if tokenizer:
            tokenizer = str(Path(tokenizer).expanduser())
            candidates = [(tokenizer, commit if tokenizer == location else resolve_commit(tokenizer, None))]
        tokenizer_source, loaded_tokenizer = _load_tokenizer(candidates, trust_remote_code)
    if tokenizer_source != location and loaded_tokenizer.vocab_size > config.get_text_config().vocab_size:
        raise InputError(
            f"The tokenizer of {tokenizer_source} has more tokens than {name} has embeddings. Name its own."
        )
    checkpoint = Checkpoint(
        name=location,
        config=config,
        tokenizer=loaded_tokenizer,
        revision=commit,
        trust_remote_code=trust_remote_code,
        lora_base=base,
        lora_base_revision=base_commit,
        eos_token_ids=eos_token_ids,
    )
    if base:
        checkpoint.check_unquantized("Merging an adapter")
    return checkpoint


def list_eos_token_ids(generation_config: Any) -> tuple[int, ...]:
    """Return a generation config's `eos_token_id`, which may be None, one id or several."""
    ids = getattr(generation_config, "eos_token_id", None)
    return (ids,) if isinstance(ids, int) else tuple(ids or ())


def _load_eos_token_ids(name: str, commit: str | None, config: Any) -> tuple[int, ...]:
    path = cached_file(name, "generation_config.json", revision=commit, **_QUIET)
    if path is None:
        return list_eos_token_ids(GenerationConfig.from_model_config(config))
    return list_eos_token_ids(GenerationConfig.from_pretrained(Path(path).parent))


def resolve_commit(name: str, revision: str | None) -> str | None:
    """Ask the hub once which commit `revision` is. Files at a commit are then read from the cache with no request."""
    if Path(name).is_dir():
        return None
    for file in ("config.json", "adapter_config.json"):
        if path := cached_file(name, file, revision=revision, **_QUIET):
            return extract_commit_hash(path, None) or revision
    return revision


def _resolve_checkpoint_path(name: str | Path, revision: str | None = None) -> str:
    directory = Path(name).expanduser()
    if directory.is_dir() and revision:
        raise InputError(f"{name} is a directory, which has no revisions. Omit `revision`.")
    if not directory.exists() and str(name).startswith((".", "/", "~")):
        raise InputError(f"Cannot load the model {str(name)!r}. There is no such directory.")
    if directory.is_file():
        raise InputError(f"{name} is a file. Name the directory that `save_pretrained` wrote.")
    if directory.is_dir() and not any((directory / file).exists() for file in ("config.json", "adapter_config.json")):
        latest_checkpoint = max(
            directory.glob("checkpoint-*"), key=lambda path: (len(path.name), path.name), default=None
        )
        hint = (
            f"one of its checkpoints, such as {latest_checkpoint}"
            if latest_checkpoint
            else "the directory that `save_pretrained` wrote"
        )
        raise InputError(f"{name} has no config.json. Name {hint}.")
    return str(directory if directory.is_dir() else name)


def _load_tokenizer(candidates: list[tuple[str | None, str | None]], trust_remote_code: bool) -> tuple[str, Any]:
    """Load from the first (name, commit) that has the files. Without them, transformers builds an empty tokenizer."""
    for name, commit in candidates:
        paths = (cached_file(name, file, revision=commit, **_QUIET) for file in _TOKENIZER_FILES if name)
        if name and (path := next(filter(None, paths), None)):
            tokenizer = AutoTokenizer.from_pretrained(name, revision=commit, trust_remote_code=trust_remote_code)
            # TransformerLens reloads it by this name, and would resolve the hub's default branch again.
            tokenizer.name_or_path = tokenizer.init_kwargs["name_or_path"] = str(Path(path).parent)
            return name, tokenizer
    raise InputError(f"{candidates[0][0]} has no tokenizer files. Name the model it came from with `tokenizer`.")


def _resolve_adapter_base(name: str, config_path: str, moved_to: str | Path | None) -> tuple[str, str | None]:
    """Return the base model's name and commit. The adapter's pinned `revision` applies to the name that it records."""
    settings = json.loads(Path(config_path).read_text("utf-8"))
    recorded = settings.get("base_model_name_or_path") or ""
    base = _resolve_checkpoint_path(moved_to) if moved_to else recorded
    revision = settings.get("revision") if base == recorded else None
    try:
        path = cached_file(base, "config.json", revision=revision)
    except OSError, ValueError:
        pinned = f" at revision {revision}" if revision else ""
        raise InputError(
            f"{name} adapts {base!r}{pinned}, which is not there. Say where it is with `lora_base`."
        ) from None
    return base, None if Path(base).is_dir() else extract_commit_hash(path, None) or revision


def check_same_shape(checkpoint: Checkpoint, base: Checkpoint) -> None:
    """Raise `InputError` unless the two checkpoints have the same depth and width."""
    config, base_config = (entry.config.get_text_config() for entry in (checkpoint, base))
    if (config.num_hidden_layers, config.hidden_size) != (base_config.num_hidden_layers, base_config.hidden_size):
        raise InputError("The base model has another depth or width. Name the one that this model was trained from.")


@contextmanager
def translate_load_errors(name: str) -> Iterator[None]:
    """Turn the errors of loading `name` into an `InputError` with the fix, and silence transformers' warnings."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    if not console.is_terminal:
        transformers.logging.disable_progress_bar()
    try:
        yield
    except ImportError as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"Cannot load the model {name!r}. It needs a library that is not installed: {cause}"
        ) from error
    except (OSError, ValueError, SafetensorError) as error:
        if isinstance(error, InputError):
            raise
        causes = (error, error.__cause__, error.__context__)
        if any(isinstance(cause, GatedRepoError) for cause in causes):
            hint = "It is gated: accept its terms on the hub, then run `hf auth login`."
        elif any(isinstance(cause, LocalEntryNotFoundError) for cause in causes):
            hint = "It is not in the cache, and the hub did not give it. Check its name and the network."
        else:
            hint = (
                f"Check the directory or hub name, and your access to it.\n{str(error).strip().splitlines()[0][:200]}"
            )
        raise InputError(f"Cannot load the model {name!r}. {hint}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
