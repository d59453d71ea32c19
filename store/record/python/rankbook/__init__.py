"""Adds your own series and settings to a run that `rankbook record` is recording."""

from __future__ import annotations

from collections.abc import Callable
from typing import SupportsFloat

__all__ = ["log", "setting"]

_settings: dict[str, str] = {}

# The recorder sets this once PyTorch has been imported.
_record_value: Callable[[str, SupportsFloat], None] | None = None


def log(name: str, value: SupportsFloat) -> None:
    """Adds a number, or a tensor of one element, to this rank's series `name`. It does nothing unless the job is
    being recorded, and never waits for a GPU."""
    if _record_value is not None:
        _record_value(name, value)


def setting(name: str, value: object) -> None:
    """Records a setting, such as a width or a dropout rate, with each run whose first step is still to come."""
    _settings[str(name)] = str(value)
