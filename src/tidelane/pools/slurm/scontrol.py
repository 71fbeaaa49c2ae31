"""Reading what `scontrol --oneliner show` prints."""

import re


def records_in(text: str) -> list[dict[str, str]]:
    """Free text, such as a node's reason, comes late in a line and replaces no earlier field."""
    lines = (re.findall(r"(?:^| )(\w+)=(\S*)", line) for line in text.splitlines())
    return [dict(reversed(pairs)) for pairs in lines if pairs]
