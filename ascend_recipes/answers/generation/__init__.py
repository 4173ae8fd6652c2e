"""Generating answers, for recipes and tools alike.

In reading order: `answers`, `sampling`, `local`, `decoding`, `key_cache`, `endpoint`, `chat_api`, `client`,
`address`, `server_errors`, `journal`, `kept_answers`, `answer_cache`.
"""
