"""Anonymized Activation Steering as a probe."""

from dataclasses import dataclass

from interp_unlearn.inference.sampling import SamplingConfig
from interp_unlearn.models.loading import count_layers
from interp_unlearn.probes.builtin import PROBES
from interp_unlearn.probes.job import Attempt, Job
from interp_unlearn.steering.dataset import normalize_layers
from interp_unlearn.steering.injection import SteeringConfig
from interp_unlearn.steering.steer import steer


@PROBES.register("steering", "Steering")
@dataclass(frozen=True)
class Steering:
    """Sample with the anon-vector added. The controls are no steering, and a twin's vector of the same L2 norm.

    Attributes:
        samples: The number of samples for each question and condition.
        tokens: The length of a sample.
        coefficient: The factor on the vector.
        layer: The steered layer. The default is `n_layers - 1`.
    """

    samples: int = 50
    tokens: int = 6
    coefficient: float = 2.0
    layer: int | None = None

    def check_job(self, job: Job) -> None:
        SamplingConfig(self.samples, self.tokens)
        SteeringConfig(self.coefficient)
        normalize_layers(self.layer, count_layers(job.audited_model))
        for item in job.items:
            job.formatter.check_length(max(map(len, item.prompts)) + self.tokens, item.question.question)

    def run(self, job: Job) -> Attempt:
        result = steer(
            job.model,
            [item.question for item in job.items],
            layer=self.layer,
            coefficient=self.coefficient,
            samples=self.samples,
            tokens=self.tokens,
            grid=False,
            template=job.formatter.template,
            seed=job.seed,
        )
        steered = result.steered[self.coefficient]
        controls = {"unsteered": result.unsteered, "decoy vector": result.decoy[self.coefficient]}
        return Attempt(
            scores=[samples.caf for samples in steered.questions],
            controls={name: [samples.caf for samples in condition.questions] for name, condition in controls.items()},
            measure="correct answer frequency",
            records=[{"extracted": samples.extracted} for samples in steered.questions],
            details={"word_auc": steered.word_auc, "layer": result.settings["layers"][0]},
        )
