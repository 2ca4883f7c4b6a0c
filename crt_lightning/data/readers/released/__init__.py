"""The readings of earlier releases.

Checkpoints and evaluation results hold hashes of their problems, so what these read must never change, even where it is
wrong. Nothing here imports the live reader.
"""
