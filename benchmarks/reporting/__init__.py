"""Turns finished runs into statistics, tables, figures and report.html."""
