"""What a server needs in order to answer as the run was trained to. It needs no torch.

In reading order:

    chat_settings  the system prompt, tools and reasoning that a run was trained with
    template       the chat template, with those as its defaults
    stock_files    putting that, and the decoding by which the run was judged, into a model's own files
    script         `serve.sh`, for a merged model or an unmerged adapter
    base_check     the part of it that refuses a changed base
    access         who can reach the server
    require_key    the middleware with which the server asks for its key on every path
    limits         what vLLM and vllm-ascend can't serve
"""
