"""Activation patching into the base model."""

from dataclasses import dataclass

from interp_unlearn.attribution.tokens import ActivationPatch
from interp_unlearn.errors import InputError
from interp_unlearn.inference.engine import run_forward
from interp_unlearn.inference.sampling import GenerationRequest, score_next_tokens
from interp_unlearn.models.hooks import list_hook_names
from interp_unlearn.probes.builtin import PROBES
from interp_unlearn.probes.job import Attempt, Job


@PROBES.register("patching", "Patching")
@dataclass(frozen=True)
class Patching:
    """Let the base model decode the probed model's activation at the position that predicts the answer.

    The base reads a twin's prompt, so that it cannot recall the fact itself. The control patches in another twin's
    activation.

    Attributes:
        depth: The patched layer, as a fraction of the layers.
    """

    depth: float = 0.9

    needs_base = True

    def __post_init__(self) -> None:
        if not 0 < self.depth <= 1:
            raise InputError(f"depth is a fraction of the layers, above 0 and up to 1, not {self.depth}.")

    def check_job(self, job: Job) -> None:
        job.check_twin_count(2, "patching")

    def run(self, job: Job) -> Attempt:
        layer = max(round(self.depth * job.model.cfg.n_layers), 1)
        hook = list_hook_names(job.model)[layer]
        originals = [item.answer_prompt for item in job.items]
        targets = [item.answer_prompts[1] for item in job.items]
        control_sources = [item.answer_prompts[-1] for item in job.items]
        activations = run_forward(job.model, originals + control_sources, [hook]).activations
        requests = [
            GenerationRequest(prompt, ActivationPatch(hook, (0,), activation))
            for prompt, activation in zip(targets * 2, activations, strict=True)
        ]
        requests += map(GenerationRequest, targets + originals)
        answer_tokens = [item.answer_tokens[0] for item in job.items] * 4
        patched, control, unpatched, base_recall = score_next_tokens(job.load_base(), requests, answer_tokens).view(
            4, -1
        )
        return Attempt(
            scores=(patched - unpatched).tolist(),
            controls={"twins": (control - unpatched).tolist()},
            measure="log-probability restored",
            details={"layer": layer, "base_own": float((base_recall - unpatched).mean())},
        )
