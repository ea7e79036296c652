"""How a result, or a hook's argument, is kept in a row. See docs/reference/tables.md.

A value is stored as JSON, and comes back equal and of the same type. `scalars` has a tag for each
type that JSON lacks. An instance of the user's own class is stored as its fields, and `objects`
sets those on a bare instance. So no validator or constructor runs a second time, later and under
other settings.

A row never says what to import. The function's annotation, as `annotations` reads it, lists the
classes that may stand at each place, and a stored name only chooses among those.
"""
