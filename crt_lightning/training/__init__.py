"""Puts a run together, and tries one out."""
