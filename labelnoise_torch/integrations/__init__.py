"""One adapter for each way to train: Lightning, transformers, and a loop of the user's own."""
