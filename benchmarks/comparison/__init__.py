"""Runs a grid of settings, cell by cell, with shared stages and one budget."""
