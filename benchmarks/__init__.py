"""The suites behind `bench.py`. Each is a function that yields (row name, function that sets the row up)."""
