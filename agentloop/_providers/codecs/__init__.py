"""One pure codec per wire API, and the code that they share. Nothing here does I/O.

A codec is a module with `encode(call_args, target) -> EncodedRequest` and a `Decoder`.
"""
