"""Checks that are too long for CI. docs/architecture.md says when to run each."""
