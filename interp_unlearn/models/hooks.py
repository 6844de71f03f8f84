"""Hook points by layer. Layer l is the residual stream entering block l, and layer n_layers leaves the last block."""

from difflib import get_close_matches

from interp_unlearn.errors import InputError
from interp_unlearn.models.protocol import Model

FINAL_NORM_HOOK = "unembed.hook_in"  # the residual stream after the final norm
FIRST_PATTERN_HOOK = "blocks.0.attn.hook_pattern"
SITES = ("resid", "attn_out", "mlp_out")


def list_hook_names(model: Model, site: str = "resid") -> list[str]:
    """List a site's hook in each layer.

    Args:
        model: The model.
        site: "resid" gives n_layers + 1 names. Another of `SITES`, or a name with `*` for the block, gives n_layers.
            Any other name stands for itself.
    """
    blocks = range(model.cfg.n_layers)
    if site == "resid":
        return [*(f"blocks.{block}.hook_resid_pre" for block in blocks), f"blocks.{blocks[-1]}.hook_resid_post"]
    pattern = f"blocks.*.hook_{site}" if site in SITES else site
    names = list(dict.fromkeys(pattern.replace("*", str(block)) for block in blocks))
    check_hooks(model, names)
    return names


def is_pattern(name: str) -> bool:
    """Whether the hook's activation has the shape `batch head query key`."""
    return name.endswith(("hook_pattern", "hook_attn_scores"))


def check_hooks(model: Model, names: list[str]) -> None:
    """Raise `InputError` for an unknown name, which a TransformerLens 3 bridge would ignore."""
    hook_points = model.hook_dict
    for name in names:
        if name not in hook_points:
            nearest = ", ".join(get_close_matches(name, [*SITES, *hook_points], cutoff=0))
            raise InputError(f"This model has no hook {name!r}. The nearest are {nearest}.")


def list_pattern_hooks(model: Model) -> dict[int, str]:
    """Map each block that has softmax attention to its attention pattern's hook."""
    names = {block: f"blocks.{block}.attn.hook_pattern" for block in range(model.cfg.n_layers)}
    hook_points = model.hook_dict
    return {block: name for block, name in names.items() if name in hook_points}


def list_user_hooks(model: Model) -> list[str]:
    """List the hook points that have a forward hook attached, each under all of its names."""
    return sorted(name for name, point in model.hook_dict.items() if point.fwd_hooks)


def has_user_hooks(model: Model) -> bool:
    """Whether any forward hook is attached."""
    return any(point.fwd_hooks for point in model.hook_dict.values())
