"""Questions about a graph, which leave it as it is."""
