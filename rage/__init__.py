"""Decoding and steering for language models, in JAX.

The public names are listed in `__init__.pyi`. Each is imported lazily on first use, so that `rage --help` does not
import JAX and a script that only samples does not import Flax.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
