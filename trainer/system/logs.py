"""How log records look on the console."""

import logging


class PlainFormatter(logging.Formatter):
    """Shows the bare message, with "warning: " or "error: " before it at those levels."""

    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return level + super().format(record)
