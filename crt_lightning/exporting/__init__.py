"""Turns a checkpoint into a model that can be served, with its card."""
