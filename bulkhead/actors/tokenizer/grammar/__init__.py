"""From a request's constraint and tools to a grammar that the executor can be trusted with."""
