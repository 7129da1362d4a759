"""The gradient of each example, read from the autograd graph of a whole batch."""
