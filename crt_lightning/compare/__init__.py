"""Decides from results whether a model is cheaper and no worse, and says why."""
