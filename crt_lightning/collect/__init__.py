"""Gets graded responses from models: what to draw, when to draw it, and in which batch."""
