"""Rewards that were written for another trainer, as functions that can be called as TRL calls its own.

In reading order:

    calling   passing a function only the keywords that it takes
    verl      a function of one answer, or of a batch
    ms_swift  a class, and a stand-in for the package that its file imports
"""
