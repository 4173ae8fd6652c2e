"""From a run's samples to each rank's forward passes. It works on lists, and needs no torch.

In reading order: `sampler`, `assignment`, `packing`, `padding`, `tree`, `schedule`, `targets`.
"""
