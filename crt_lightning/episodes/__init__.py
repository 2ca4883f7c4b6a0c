"""Responses of several turns, between which tools run. `environment.py` is the seam, and `episode.py` has the rules."""
