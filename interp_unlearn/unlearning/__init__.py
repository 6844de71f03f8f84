"""Unlearning and fine-tuning on plain transformers models: one loop, and one small class for each method."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["methods"])
