"""Runs a kernel's own source on the CPU, thread by thread, and watches what it does."""

from .arrays import Array, watched
from .global_memory import GlobalMemory
from .launch import run
from .sites import SourceLine
