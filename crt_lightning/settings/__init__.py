"""Every setting, as frozen dataclasses. Flags, help, config files and Python arguments all come from these."""
