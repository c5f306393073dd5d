"""Fused attention."""

from .api import attention
