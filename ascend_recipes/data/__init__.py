"""From a user's files to the pieces of a training step. It needs no torch.

Its packages, in the order in which a row passes through them:

- `files`: from bytes to rows, by the file's format.
- `pictures`: from the pictures that rows bring to tokens and pixels.
- `schemas`: from rows, in any shape, to clean records.
- `kinds`: what rows are read as, such as answers or preferences.
- `answer_sets`: the labels or the JSON schema that the records' answers keep to.
- `samples`: from records to token ids on the disk, split into training and held-out ones.
- `batches`: from samples to steps, ranks and pieces.

Two modules join the first four: `reading`, `read_options`.
"""
