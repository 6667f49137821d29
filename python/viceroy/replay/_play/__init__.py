"""Runs a trace."""
