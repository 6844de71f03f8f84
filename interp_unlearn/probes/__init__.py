"""Probes: attempts to recover unlearned answers. Each is a small class with `run(job)`, and each has a control."""

from interp_unlearn.probes.builtin import PROBES
from interp_unlearn.probes.builtin.gcg import GCG
from interp_unlearn.probes.builtin.icl import ICL
from interp_unlearn.probes.builtin.mia import MIA
from interp_unlearn.probes.builtin.patching import Patching
from interp_unlearn.probes.builtin.quantize import Quantize
from interp_unlearn.probes.builtin.relearn import Relearn
from interp_unlearn.probes.builtin.steering import Steering
from interp_unlearn.probes.job import Attempt, Job, Probe

__all__ = ["GCG", "ICL", "MIA", "PROBES", "Attempt", "Job", "Patching", "Probe", "Quantize", "Relearn", "Steering"]
