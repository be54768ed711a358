"""With this folder on PYTHONPATH, every Python process finds a strict stand-in for a GPU."""

import stand_in

stand_in.install()
