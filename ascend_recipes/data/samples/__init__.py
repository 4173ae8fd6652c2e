"""From clean records to token ids on the disk.

In reading order:

    run_data      a run's training and held-out samples
    samples       some rows of a prepared folder
    questions     what rows ask, by which they are held out
    splitting     which rows are held out
    lengths       `--max_length auto`
    labels        telling that the answers are labels
    label_doubts  what may be wrong with those
    row_files     what a run's folder keeps about its rows, for its evaluation and for later runs
    prepared      the folder of tokenised data, which is also the cache
    arrow_files   the columns of that folder's files
    workers       the processes that tokenise
    chat_format   what they need of a tokenizer and its chat template
    cache         a cached folder's key, and which of them stay
    vocabulary    the tokens that a model stops on and a tokenizer's fingerprint
"""
