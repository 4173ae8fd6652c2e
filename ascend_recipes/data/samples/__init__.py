"""From clean records to token ids on the disk.

In reading order: `run_data`, `samples`, `questions`, `splitting`, `lengths`, `labels`, `label_doubts`, `row_files`,
`prepared`, `mapped_table`, `arrow_files`, `workers`, `chat_format`, `cache`, `vocabulary`.
"""
