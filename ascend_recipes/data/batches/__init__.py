"""From a run's samples to each rank's forward passes. It works on lists, and needs no torch.

In reading order:

    sampler     which samples make up each step
    assignment  which rank gets which of a step's sequences
    packing     sequences laid end to end in pieces, with each shared prefix once
    tree        a step's prefix tree, cut into pieces that continue one another
    schedule    the order of those pieces' forward and backward passes
    targets     whose targets a forward pass scores
"""
