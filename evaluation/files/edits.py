"""Tell from two runs' records whether the user's code, or a column that it reads, was edited in between.

A record's `run.hashes` has the keys `ROLE:NAME:MODULE` and `column:SET:NAME`. Earlier releases recorded none,
and `content:SET:` stands for a change in the prompts or golds of such a run.
"""

from collections.abc import Iterable, Mapping


def edited(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    """The keys whose hashes differ. A key that one run lacks is code that it did not use, or did not record."""
    return [key for key, digest in after.items() if before.get(key, digest) != digest]


def describe_edits(keys: Iterable[str]) -> str:
    def describe(role: str, name: str, part: str) -> str:
        if role == "column":
            return f"the column {part!r} of {name}"
        if role == "content":
            return f"the content of {name} (its file changed, or this release reads it better; see CHANGELOG.md)"
        return f"the code or data of {part} that the {role} {name} uses"

    return "; ".join(describe(*key.split(":", 2)) for key in keys)
