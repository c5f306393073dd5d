"""Runs a kernel's own Python source on the CPU: one greenlet for each thread, one block at a time."""

from .launch import run
from .memory import GlobalMemory
