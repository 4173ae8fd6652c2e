"""Word files and web pages: what a person sees in them is read or counted, and nothing else is read.

Each reader goes through its file once. Neither opens anything that the file names.

In reading order: `blocks`, `word`, `word_parts`, `word_fields`, `web_page`, `web_styles`, `web_context`,
`web_counters`, `numbering`, `notation`.
"""
