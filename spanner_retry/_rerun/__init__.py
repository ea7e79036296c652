"""Making a rerun find the function's data as the first attempt found it.

Spanner undoes an aborted attempt's writes, but not what it did in memory. We undo that, without
undoing another thread's change. There are three kinds of data, and `reruns` joins them:

- The function's own. `survey` reads from its code what it may change, `notes` copies that, and
  `verdict` decides what goes back. That is a guess, so `checks` holds the rerun against it, and
  against the earlier attempts' `work`, before the Commit.
- The frameworks' objects and files, which belong to one request whoever changes them. `frameworks`
  finds and notes them, with the help of `files` and of the notes in each framework's own folder.
  `belongings` tells `checks` which of their changes a memo must not make the rerun skip.
- Iterators, which `iterators` records, so that each attempt gets the same items.

If a file or an iterator has been read and cannot go back, `spent` refuses the rerun.

docs/reference/reruns.md has the rule as a user needs it. No framework is imported for any of this.
"""

from .reruns import Reruns, puts_back
