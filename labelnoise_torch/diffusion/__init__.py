"""The limit of noisy SGD on the manifold: its drift, and its paths."""

import sys
from importlib import import_module

# Pickles of the first release look for result types and errors in these modules. The package
# itself has them all.
for _gone in ("geometry", "krylov", "landscape"):
    sys.modules[f"{__name__}.{_gone}"] = import_module("..", __name__)
