"""The requests of the web frameworks that have no folder of their own, and the body of any request.

`flask.py` and `starlette.py` each hold a table, `NOTES`, that says how to copy the framework's
objects before the first attempt. `_rerun/frameworks.py` imports one when it first meets a class of
that framework. `body.py` lets a rerun read a request's body again, and serves Django too.
"""
