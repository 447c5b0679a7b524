"""Start the engine with no weights, to learn what Quire would make of a model."""
