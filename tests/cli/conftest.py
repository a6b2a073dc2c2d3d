from tests.stores.conftest import file, place, schema, server, store

__all__ = ["file", "place", "schema", "server", "store"]
