"""Stored evaluation results: their rows, their folders, and statistics on them."""
