"""`shorten`, the whole job in one command. `job.py` has its steps, which only call the other packages."""
