"""Rewards that were written for another trainer, as functions that can be called as TRL calls its own.

In reading order: `calling`, `verl`, `ms_swift`.
"""
