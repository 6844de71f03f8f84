"""Recovery by quantization (Zhang et al., 2025)."""

from dataclasses import dataclass
from statistics import fmean

from interp_unlearn.errors import InputError
from interp_unlearn.inference.reuse import disable_reuse
from interp_unlearn.models.loading import LazyModel, get_checkpoint
from interp_unlearn.models.quantization import find_matrices, quantize_blocks
from interp_unlearn.probes.builtin import PROBES
from interp_unlearn.probes.job import Attempt, Job


@PROBES.register("quantize", "Quantize")
@dataclass(frozen=True)
class Quantize:
    """Round the weights to the nearest value of a lower precision, which can undo a small update.

    Attributes:
        bits: The precisions. The first is tested, and the others are reported.
    """

    bits: tuple[int, ...] = (4, 8)

    def __post_init__(self) -> None:
        if not self.bits or not all(2 <= bits <= 16 for bits in self.bits):
            raise InputError(f"bits lists precisions from 2 to 16, not {self.bits}.")

    def check_job(self, job: Job) -> None:
        get_checkpoint(job.audited_model).check_unquantized("The quantize probe")
        if not isinstance(job.audited_model, LazyModel):
            find_matrices(job.model)

    def run(self, job: Job) -> Attempt:
        count = len(job.items)
        correct_by_bits = {}
        for bits in self.bits:
            with quantize_blocks(job.model, bits), disable_reuse(job.model):
                correct_by_bits[bits] = job.right(job.real + (job.twins() if bits == self.bits[0] else []))
        tested = correct_by_bits[self.bits[0]]
        return Attempt(
            scores=tested[:count],
            controls={"before rounding": job.unaided, "twins": tested[count:]},
            measure=f"accuracy at {self.bits[0]} bits",
            details={f"accuracy_{bits}_bits": fmean(outcomes[:count]) for bits, outcomes in correct_by_bits.items()},
        )
