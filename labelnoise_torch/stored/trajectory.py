"""The content of a file that ``Trajectory.save`` wrote, in the newest format."""

from typing import Any

FORMAT, VERSION = "labelnoise_torch.Trajectory", 2


def migrated(content: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no ``stderr``. A format that is newer than ours is left as it is."""
    if content["version"] == 1:
        return {**content, "version": 2, "stderr": None}
    return content
