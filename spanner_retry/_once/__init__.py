"""Committing exactly once.

Two things can make a sound transaction happen twice. A client can send its request again, and a
Commit can get no answer, so that nobody knows whether to repeat it. Both are solved by a row that
is written in the user's own commit, and so exists exactly if their work does.

For the first, that row holds a key, a fingerprint of the request and the result (`keys.py`). For
the second, it is a marker with a random id (`settling.py`). `http.py` builds an endpoint on top of
keys.
"""
