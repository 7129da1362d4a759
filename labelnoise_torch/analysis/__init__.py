"""Questions about finished runs, each answered with several measurements.

    comparison.py   is one model flatter than another?
    landscapes.py   what does the loss look like nearby?
    series.py       how did the measures change from one checkpoint to the next?

``journal.py`` and ``report.py`` save a series, and ``command.py`` is ``labelnoise measure``.
"""

from .command import run_measure
from .comparison import Comparison, compare
from .landscapes import Landscape, landscape
from .series import measure_checkpoints
