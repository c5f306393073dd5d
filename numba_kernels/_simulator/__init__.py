"""Runs a kernel's own source on the CPU: a greenlet for each thread, one block or cluster at a time."""

from .launch import run
from .memory import GlobalMemory
from .sites import SourceLine
