"""`nk.info()`."""

import html
import platform
from importlib import metadata

from .._compiler import cache_folder, toolchain_versions
from .._version import __version__
from . import driver
from .settings import default_backend


class Info(dict[str, str]):
    """A dictionary that prints as a table."""

    def __repr__(self) -> str:
        width = max(map(len, self), default=0)
        return "\n".join(f"{name:{width}}  {value}" for name, value in self.items())

    def _repr_pretty_(self, printer: object, cycle: bool) -> None:
        printer.text(repr(self))  # type: ignore[attr-defined]

    def _repr_html_(self) -> str:
        row = '<tr><th style="text-align:left">{}</th><td style="text-align:left">{}</td></tr>'
        return f"<table>{''.join(row.format(*map(html.escape, item)) for item in self.items())}</table>"


def info() -> Info:
    """Versions, the device, the default backend and why, and the cache folder."""
    facts = Info({"numba_kernels": __version__, "python": platform.python_version()})
    for name in ("numpy", "scipy", "numba", "numba-cuda"):
        facts[name] = next((found.version for found in metadata.distributions(name=name)), "not installed")
    try:
        facts["toolchain"] = ", ".join(f"{name} {version}" for name, version in toolchain_versions().items())
    except RuntimeError as error:
        facts["toolchain"] = str(error)
    facts["device"] = "none" if driver.problem() else driver.default_device().describe()
    facts["backend"], facts["reason"] = default_backend()
    facts["cache"] = str(cache_folder())
    return facts
