"""The probes that can be selected by name, one in each module."""

from interp_unlearn.probes.job import Probe
from interp_unlearn.registry import Registry

PROBES: Registry[type[Probe]] = Registry("probe", __name__)
