"""The work of `export_gguf.py`. The weights come from `_exporting.tuned`, as those of a merge do.

In reading order:

    exporting     from a run to the two files
    architecture  the model's sizes and positions, as llama.cpp names them
    vocabulary    its tokenizer
    tensors       its weights, written one at a time
    modelfile     what Ollama needs beside the weights
    go_template   the chat template, in the language that Ollama reads
"""
