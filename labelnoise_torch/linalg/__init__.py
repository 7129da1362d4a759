"""Numerical methods that know nothing of models: a product goes in, and a result comes out."""
