"""What a script may use with pplaunch. None of it is required, and importing it loads no torch."""

from pplaunch._export.api import export
from pplaunch._export.errors import ExportError
from pplaunch._heartbeat import heartbeat

__all__ = ["ExportError", "export", "heartbeat"]
