"""Generating answers, for recipes and tools alike.

In reading order:

    answers        a request and an answer in one form, and what can turn one into the other
    local          a model in this process, which answers in batches
    decoding       from one batch of prompts' ids to the answers' ids
    key_cache      the keys and values that it keeps meanwhile
    endpoint       a server with an OpenAI-style API
    chat_api       our requests and answers in that API's form
    client         the calls to such a server
    address        its address, its key and the proxy on the way
    server_errors  what its failures mean
    journal        answers kept on disk as they arrive
    kept_answers   a tool's answers so far, from which a stopped command goes on
"""
