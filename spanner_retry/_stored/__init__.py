"""What we keep in the database: our tables, and the values in their rows.

`tables` describes a table and writes its DDL. The rest is about a keyed call's result or a durable
hook's argument. docs/reference/tables.md defines the formats.

`encoding` writes a value as JSON, and `decoding` rebuilds it, equal and of the same type. `scalars`
has a tag for each type that JSON lacks. An instance of the user's own class is stored as its
fields, and `objects` sets them on a bare instance. So no validator or constructor runs a second
time, later and under other settings.

A row never says what to import. The function's annotation, as `annotations` reads it, lists the
classes that are allowed at each position, and a stored name only chooses among them.

New rows are written only in the current format. `old_formats` reads what earlier releases wrote.
"""
