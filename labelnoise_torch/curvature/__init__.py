"""The training loss as a function of the parameters, and its curvature."""
