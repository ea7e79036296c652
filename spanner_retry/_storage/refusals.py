"""The limits on a value, and the errors for one that cannot be stored or rebuilt."""

from .._runtime.callables import short_name

MOST_BYTES = 1 << 20
DEEPEST = 100
A_KEY = object()  # In a location, stands for the key of a dict itself.


class Unfit(Exception):
    """A value that cannot be stored, or fingerprinted. The text says which, and where."""

    def __init__(self, problem: str, fix: str) -> None:
        self.problem, self.fix = problem, fix


class AnnotationMismatch(ValueError):
    """A stored value and today's annotation do not fit. The text holds none of the value."""

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(problem)
        self.fix = fix


class Location:
    """Where in a value a walk has got to, for an error. It stops a walk that goes too deep."""

    def __init__(self, root: str, fix_for_depth: str) -> None:
        self.root = root
        self.keys: list[object] = []
        self._fix = fix_for_depth

    def enter(self, key: object) -> None:
        self.keys.append(key)
        if len(self.keys) > DEEPEST:
            problem = f"{str(self)[:60]}... contains itself, or is over {DEEPEST} deep"
            raise Unfit(problem, self._fix)

    def leave(self) -> None:
        self.keys.pop()

    def __str__(self) -> str:
        text = self.root
        for key in self.keys:
            shown = short_name(repr(key)) if type(key) in (str, int) else "..."
            text = f"a key of {text}" if key is A_KEY else f"{text}[{shown}]"
        return text
