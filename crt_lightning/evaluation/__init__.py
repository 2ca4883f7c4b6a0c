"""Measures what training did."""
