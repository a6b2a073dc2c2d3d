"""Declares functions as tools, and executes their calls."""
