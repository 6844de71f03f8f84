"""Anon-vectors, the AUSS metrics, similarity between models, and layer sweeps."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["metrics"])
