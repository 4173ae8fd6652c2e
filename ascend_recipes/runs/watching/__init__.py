"""Watching a run as it trains: its speed, its losses, and whether it has stalled.

In reading order: `progress`, `bad_steps`, `curves`, `stalls`.
"""
