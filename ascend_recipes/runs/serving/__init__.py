"""What a server needs in order to answer as the run was trained to. It needs no torch.

In reading order: `chat_settings`, `template`, `stock_files`, `answer_files`, `script`, `base_check`, `access`,
`require_key`, `limits`.
"""
