"""Pickles of the first release look for the monitors in submodules of this name."""

import sys

from .integrations import callbacks
from .monitors import prediction

for _gone in ("distance", "limit", "spectrum", "trace"):
    sys.modules[f"{__name__}.{_gone}"] = callbacks
sys.modules[f"{__name__}.prediction"] = prediction
