"""Access to model providers: the client, HTTP, and one pure codec per wire API."""
