"""Behind `numba_kernels.torch`.

Each operation is a plain function, which `torch.compile` traces, around a custom operator, which it does not.
"""
