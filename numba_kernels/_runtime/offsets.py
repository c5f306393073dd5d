"""The checks of lengths and offsets whose values are on the host."""

import numpy as np


def check_lengths_on_host(name: str, lengths: np.ndarray, most: int) -> None:
    if lengths.size and not 0 <= lengths.min() <= lengths.max() <= most:
        raise ValueError(
            f"{name} holds {lengths.min() if lengths.min() < 0 else lengths.max()}; expected 0 to {most}"
        )


def check_offsets_on_host(name: str, offsets: np.ndarray, tokens: int) -> None:
    check_lengths_on_host(name, offsets, tokens)
    if (falls := np.flatnonzero(offsets[1:] < offsets[:-1])).size:
        raise ValueError(
            f"{name} falls from {offsets[falls[0]]} to {offsets[falls[0] + 1]}; expected it never to fall"
        )
