"""Lets a tool import the checkout that it lies in, even if that is not installed. Each tool imports this first."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
