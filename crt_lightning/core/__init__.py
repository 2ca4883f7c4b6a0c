"""The records that every layer speaks of. They know nothing of models, files or torch."""
