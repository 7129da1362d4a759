"""Thin adapters that run the monitors in Lightning, in transformers and in plain loops."""
