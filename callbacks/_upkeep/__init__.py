"""What every run needs, whatever its method. Each has a config key of its own, so it survives a swap of callbacks."""
