"""The optimizer wrapper, its random streams, and its adapter for a Trainer."""
