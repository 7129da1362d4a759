"""Users' checkpoints: find them, read them, and write their weights into a model.

finding.py        which files of a folder are checkpoints
    steps.py          the step of each
formats.py        from a path to the nested dictionary that was saved
pickles.py        the formats that hold pickles, read without running any of their code
hugging_face.py   what transformers and PEFT know of their own folders
matching.py       which entries of that dictionary are the model's, and whether they fit
loading.py        all of that in turn
"""

from .errors import CheckpointError, NoWeightsError, some_of
from .finding import Found, find_checkpoints, natural_order, stamp_of
from .loading import Checkpoint, Source, read_checkpoint
