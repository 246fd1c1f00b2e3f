"""What the selector refused and why, and what would be faster."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator


class Report:
    """The part of `explain` that does not describe the chosen candidate."""

    def __init__(self) -> None:
        #: Takes the chosen engine, and gives the operation's own advice.
        self.adviser: Callable[[str], Iterable[str]] = lambda engine: ()
        self._notes: dict[str, None] = {}

    def note(self, topic: str, text: str) -> None:
        """Add a line, unless it is there: an engine's many configurations are listed once."""
        self._notes[f"{topic}: {text}"] = None

    def refuse(self, candidate: str, reason: str) -> None:
        self.note("refused", f"{candidate}: {reason}")

    def notes(self) -> list[str]:
        return list(self._notes)

    def advice(self, engine: str) -> list[str]:
        """Return the changes that would speed that engine up."""
        return [f"faster: {change}" for change in (*self._for_options(), *self.adviser(engine))]

    def _for_options(self) -> Iterator[str]:
        reasons = " ".join(note for note in self._notes if note.startswith("refused"))
        if "TF32" in reasons:
            yield "options(tf32=True) allows tensor cores, which keep 10 bits of each input"
        if "workspace_limit" in reasons:
            yield "a larger workspace_limit allows routes that may be faster"
        if "deterministic" in reasons:
            yield "deterministic=False allows engines that may be faster"
