"""From a spec to compiled code, and the cache that keeps it."""
