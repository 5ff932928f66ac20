"""The manual's code, as a reader would save it."""

import re
import textwrap

from tests.support.running import ROOT

DOCS = ROOT / "docs"


def blocks(page, language):
    found = re.findall(rf"^( *)```{language}\n(.*?)^\1```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [textwrap.dedent(block) for _, block in found]


def save(folder, *pages):
    """Each Python block of these pages names its file in its first line."""
    for block in (block for page in pages for block in blocks(DOCS / page, "python")):
        path = folder / re.match(r"# (\S+\.py)\n", block)[1]
        path.parent.mkdir(exist_ok=True)
        path.write_text(block)
