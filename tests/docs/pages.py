"""The manual's code, so that the tests run what a reader would copy."""

import re

from tests.support.running import ROOT


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def files_in(name):
    """The code blocks whose first line is a comment with a file's name."""
    blocks = re.findall(r"^```\w+\n(?:#|--) ([\w./]+)\n(.*?)^```$", page(name), re.MULTILINE | re.DOTALL)
    return dict(blocks)
