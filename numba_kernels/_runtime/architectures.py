"""What the plans need to know about each GPU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    number: int
    shared_bytes: int  # the most that one block can have

    @property
    def name(self) -> str:
        return f"sm_{self.number}"


ARCHITECTURES = {
    f"sm_{number}": Architecture(number, kibibytes * 1024)
    for number, kibibytes in {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}.items()
}


def nearest(number: int, shared_bytes: int) -> Architecture:
    """The newest listed architecture whose kernels this GPU can run."""
    fitting = [a for a in ARCHITECTURES.values() if a.number <= number and a.shared_bytes <= shared_bytes]
    return fitting[-1] if fitting else ARCHITECTURES["sm_75"]
