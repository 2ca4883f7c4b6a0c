"""Small tasks, each with a tiny model, on which whole runs take minutes."""
