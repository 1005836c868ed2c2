"""Measurements of the machine that need no model."""
