"""Numba's kernel language in Python: what a simulated kernel sees in place of `numba.cuda`."""

from .numba_api import stand_in
