"""The minimisers of a loss: the way to them, the distance, and their geometry."""
