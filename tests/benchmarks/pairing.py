"""The time and memory of `make_pairs.py` on a PDF of 50 pages and of 500, with a teacher that answers at once."""

import json
import random
import re
import subprocess
import tempfile
import time
from pathlib import Path

from tests.benchmarks.exporting import peak_bytes
from tests.data.files import pdfs
from tests.helpers import support
from tests.stand_ins.chat_servers import completion, stand_in


def teacher(_, body):
    quotes = re.findall(r"Depot \d+-\d+ keeps parcels", body["messages"][-1]["content"])[:8]
    pairs = [{"quote": quote, "question": f"Is it so that {quote}?", "answer": "Yes."} for quote in quotes]
    return completion(content=json.dumps(pairs))


def page(number, rng):
    texts = (
        f"Depot {number}-{line} keeps parcels: {' '.join(rng.choices(support.WORDS[:10], k=9))}." for line in range(40)
    )
    lines = (pdfs.drawn(text, 50, 130 + 14 * line) for line, text in enumerate(texts))
    return pdfs.drawn(f"Region {number}", 50, 100, 18) + "".join(lines)


if __name__ == "__main__":
    print("| Pages | Pairs | Seconds | Peak memory, MB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name, stand_in(teacher) as address:
        for pages in (50, 500):
            path, out = Path(name, "a.pdf"), Path(name, f"{pages}.jsonl")
            pdfs.pdf(path, *(page(number, random.Random(number)) for number in range(pages)))
            flags, start = ["--output", out, "--endpoint", address, "--endpoint_model", "any"], time.perf_counter()
            peak = peak_bytes(support.ROOT / "tools/make_pairs.py", path, *flags, stderr=subprocess.DEVNULL)
            seconds = time.perf_counter() - start
            print(f"| {pages} | {len(support.read_jsonl(out)):,} | {seconds:.0f} | {peak / 1e6:.0f} |", flush=True)
