"""From a recipe to compiled code, and the cache that keeps it."""
