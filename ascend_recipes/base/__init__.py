"""What every layer needs: messages, errors, signals and facts about the machine.

But for the progress bar, these need only the standard library, so the doctor can use them on a broken machine.
The package `fetching` gets models from a hub, and needs its clients.

In reading order: `console`, `progress_bar`, `known_errors`, `commands`, `parser`, `private`, `ranks`, `signals`,
`host`, `chips`, `score_names`, `trackers`, `tolerance`, `patches`, `upstream`.
"""
