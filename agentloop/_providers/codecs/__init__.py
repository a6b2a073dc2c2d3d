"""One pure codec per wire API, and the code that they share. Nothing here does I/O.

A codec is a module with `encode(call_args, target) -> EncodedRequest` and a `Decoder`. It may
have `can_search(call_args, model)`, if `WebSearch` works only for some requests.
`encode` is safe to call in a thread, and should be if `media.is_slow_to_encode` says so.
"""
