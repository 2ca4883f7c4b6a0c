"""Turns saved results into tables, figures and a page."""
