"""The clean slate: a rerun finds the function's data as the first attempt found it.

Spanner undoes an aborted attempt's writes, but not what it did in memory. We undo that, without
ever undoing another thread's change. There are three kinds of data, and `clean_slate` joins them:

- The function's own. `survey` reads from its code what it may change, `own_data` notes that and
  puts it back, and `sharing` says what other calls were given too.
- The frameworks' objects and files, which belong to one request whoever changes them. `search`
  finds them, `kinds` knows them, and `memory`, `files` and `body` note them.
- Iterators, which `iterators` records, so that each attempt gets the same items.

docs/reference/reruns.md has the rule as a user needs it. No framework is imported for any of this.
"""

from .clean_slate import CleanSlate, puts_back

__all__ = ["CleanSlate", "puts_back"]
