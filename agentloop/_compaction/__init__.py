"""Built-in `prepare` functions that keep a long history inside a model's context window."""
