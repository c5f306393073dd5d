"""What the plans need to know about each GPU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    number: int
    shared_bytes: int  # the most that one block can have
    multiprocessors: int  # of a typical card, for the simulator
    instructions: int  # the oldest architecture that has all the instructions its plans use

    @property
    def name(self) -> str:
        return f"sm_{self.number}"

    @property
    def has_wgmma(self) -> bool:
        """Hopper's instructions did not pass on to its successors."""
        return self.number == 90

    def runs_on(self, number: int, shared_bytes: int) -> bool:
        """Whether such a GPU can run this architecture's plans."""
        able = number == self.number if self.has_wgmma else number >= self.instructions
        return able and shared_bytes >= self.shared_bytes


ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (
        Architecture(75, 64 * 1024, 40, 75),
        Architecture(80, 163 * 1024, 108, 80),
        Architecture(86, 99 * 1024, 84, 80),
        Architecture(89, 99 * 1024, 128, 89),
        Architecture(90, 227 * 1024, 132, 90),
        Architecture(100, 227 * 1024, 148, 89),
        Architecture(120, 99 * 1024, 170, 89),
    )
}


def nearest(number: int, shared_bytes: int) -> Architecture:
    """The newest listed architecture, no newer than this GPU, whose plans it can run."""
    fitting = [a for a in ARCHITECTURES.values() if a.number <= number and a.runs_on(number, shared_bytes)]
    return fitting[-1] if fitting else ARCHITECTURES["sm_75"]
