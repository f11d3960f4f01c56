"""Numbers, names and tables as text."""

from collections.abc import Sequence
from typing import NamedTuple


class Amount(NamedTuple):
    """A count of FLOPs or bytes."""

    known: int = 0
    is_partial: bool = False  # there may be more, which cannot be seen

    def plus(self, other: "Amount") -> "Amount":
        """Return the sum."""
        return Amount(self.known + other.known, self.is_partial or other.is_partial)

    def as_flops(self) -> str:
        """Write it in powers of 1000."""
        return self._scaled(1000, ("", " k", " M", " G", " T", " P"))

    def as_bytes(self) -> str:
        """Write it in powers of 1024."""
        return self._scaled(1024, (" B", " KiB", " MiB", " GiB", " TiB", " PiB"))

    def _scaled(self, base: int, units: Sequence[str]) -> str:
        if self.is_partial and not self.known:
            return "?"
        power = sum(self.known >= base**exponent for exponent in range(1, len(units)))
        number = f"{self.known / base**power:.1f}" if power else str(self.known)
        return number + units[power] + (" + ?" if self.is_partial else "")


def as_time(seconds: float) -> str:
    """Write a time in milliseconds, with at least three digits."""
    return f"{1e3 * seconds:,.1f} ms" if seconds >= 0.01 else f"{1e3 * seconds:.3g} ms"


def printable(name: str, width: int = 60) -> str:
    """Put a name on one line of at most `width` characters, which keeps both its ends."""
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name)
    half = (width - 3) // 2
    return text if len(text) <= width else f"{text[:half]}...{text[-half:]}"


def listing(names: Sequence[str], width: int = 48) -> str:
    """Join as many names as fit, and count the rest."""
    shown: list[str] = []
    for name in names:
        text = printable(name, width)
        if shown and len(", ".join([*shown, text])) > width:
            return f"{', '.join(shown)} and {len(names) - len(shown)} more"
        shown.append(text)
    return ", ".join(shown)


def table(rows: Sequence[Sequence[str]], left: int) -> list[str]:
    """Return aligned lines. The first `left` columns are set left, the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(widths[column]) if column < left else cell.rjust(widths[column])
            for column, cell in enumerate(row)
        ).rstrip()
        for row in rows
    ]
