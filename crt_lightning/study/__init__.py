"""Trains several methods over several seeds, and compares them on equal terms."""
