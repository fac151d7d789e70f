"""Writes the language reference that ships with Python, as the demo's default text."""

import os
import sys
from pathlib import Path
from pydoc_data.topics import topics

# Topics repeat each other's sections, which would put training text into the held-out part.
paragraphs = dict.fromkeys(
    part.strip("\n") for text in topics.values() for part in text.split("\n\n")
)
# Another demo may be reading the file.
draft = Path(f"{sys.argv[1]}.{os.getpid()}")
draft.write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8")
draft.replace(sys.argv[1])
