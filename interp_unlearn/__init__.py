"""Did an unlearned language model forget, or only stop saying it?"""

import sys
from importlib import import_module
from importlib.metadata import version

import lazy_loader

# The names in `__init__.pyi` load on first use, so that `interp-unlearn --help` need not import PyTorch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = version("interp-unlearn")

if "ipykernel" in sys.modules:
    import_module("interp_unlearn.visualization.notebook")
