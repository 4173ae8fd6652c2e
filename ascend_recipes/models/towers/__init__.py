"""The frozen vision tower, which turns a picture into the features that the text model reads.

In reading order: `tower`, `features`.
"""
