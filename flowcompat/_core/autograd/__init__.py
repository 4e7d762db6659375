"""The recorded graph, how ops add to it, and the engine that walks it backwards."""
