"""The loss that is measured: over all the data, at one point, and on one batch."""
