"""Where the project's files are."""

from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
STORED = PROJECT / "tests/stored"  # what earlier releases wrote; never regenerate it
