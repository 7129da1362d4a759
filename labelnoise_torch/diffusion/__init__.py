"""The manifold of minimisers, and the diffusion that SGD follows on it."""
