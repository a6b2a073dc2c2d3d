"""Retry strategies, which accept or reject a model's output, and `get_response`."""
