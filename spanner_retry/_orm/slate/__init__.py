"""The clean slate: a rerun finds the request's objects as the first attempt found them.

`search` finds what a call was given, `kinds` says which of that belongs to one request, and
`memory`, `files` and `body` note it and put it back. No framework is imported for this.
"""

from .clean_slate import CleanSlate, puts_back

__all__ = ["CleanSlate", "puts_back"]
