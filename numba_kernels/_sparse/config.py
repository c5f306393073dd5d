"""What is compiled into the kernels that check and sort."""

from dataclasses import dataclass

from .._compiler import static


@static
@dataclass(frozen=True)
class IndexLayout:
    compressed: bool
    by_columns: bool


@static
@dataclass(frozen=True)
class Carrying:
    origins: bool
