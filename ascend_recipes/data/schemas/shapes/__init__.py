"""The shapes in which trainers and platforms write a row. `records.py` puts these together.

Whatever could change what should be trained is either understood here, or stops the run with a question.
In reading order: `dialects`, `values`, `messages`, `calls`, `exports`, `paths`, `pictures`,
`written`, `candidates`, `cells`, `exchanges`, `pairs`, `ratings`, `documents`, `proposals`.
"""
