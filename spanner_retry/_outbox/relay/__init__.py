"""The relay, which delivers the messages that their calls did not.

`state.py` is all that a running relay knows, and `deciding.py` is its next step, as a pure function
of that and the time. `run.py` takes the step, and tells the state what came of it.
"""
