"""The values, exceptions and protocols that every other layer uses."""
