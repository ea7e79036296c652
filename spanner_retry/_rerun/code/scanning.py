"""Running a function's bytecode on paths, to learn what it calls and what it changes.

Only the instructions that move a reference are known by name. Any other just changes the depth of
the stack, by as much as `dis` says. A new version of Python can move a reference in a new way, and
a change would then go unseen, so the bytecode of a version that we do not know is `Unreadable`.
A function that is defined inside, a comprehension too, counts as a part of the one around it.
"""

import dis
import enum
import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any, NamedTuple

from ..._core.runtime.callables import parameters_of
from .paths import ANY, DEEP, EACH, SLICE, WHOLE, Attribute, Item, Path, Result, Step, item_under

Value = frozenset[Path]  # All that an expression may be.

_NOTHING: Value = frozenset()
_MOST_PATHS = 64  # For one variable. Past that, it is taken to be anything below their roots.
BUDGET = 24_000  # Steps for all that is read on behalf of one function. Each takes about 4 µs.
_STEPS_OF_AN_INSTRUCTION = 2
_NEWEST_PYTHON = 3, 15
IMPORT = "import "  # Starts the name of a root that is a module which the function imports.
TAKES_A_HOOK = {"after_commit", "after_rollback", "on_commit"}
# How many new containers these put around the items of their receiver, or of their arguments.
_METHODS = {"get": 0, "pop": 0, "popleft": 0, "setdefault": 0, "popitem": 1}
_METHODS |= {"copy": 1, "keys": 1, "values": 1, "items": 2}
_FUNCTIONS = {"next": 0, "anext": 0, "min": 0, "max": 0, "groupby": 3}
_FUNCTIONS |= dict.fromkeys(["list", "tuple", "set", "dict", "deque", "sorted", "reversed"], 1)
_FUNCTIONS |= dict.fromkeys(["iter", "filter", "chain", "islice", "copy"], 1)
_FUNCTIONS |= dict.fromkeys(["frozenset", "filterfalse", "takewhile", "dropwhile"], 1)
_FUNCTIONS |= dict.fromkeys(["enumerate", "zip", "zip_longest", "pairwise", "batched"], 2)
_ADDS_AN_ITEM = {"append", "appendleft", "add", "insert", "setdefault"}
_ADDS_ITEMS = {"extend", "update", "subtract"}
TAKING_METHODS = {"pop", "popleft", "remove", "clear"}
CHANGING_METHODS = _ADDS_AN_ITEM | _ADDS_ITEMS | TAKING_METHODS | {"__setitem__", "__delitem__"}
CHANGING_METHODS |= {"extendleft", "popitem", "discard", "sort", "reverse", "rotate", "move_to_end"}
CHANGING_METHODS |= {"difference_update", "intersection_update", "symmetric_difference_update"}
_SLOTS_OF_A_LOOP = 2 if sys.version_info >= (3, 15) else 1  # The iterator, and then its position.
# How the names of the instructions begin that never go on to the next one.
_LEAVES = "RETURN_VALUE", "RETURN_CONST", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD"
_COMPUTES = "BINARY_", "UNARY_", "BUILD_", "FORMAT_", "CONVERT_"
_TESTS = "COMPARE_OP", "IS_OP", "CONTAINS_OP", "TO_BOOL", "UNARY_NOT"


class Unreadable(Exception):
    """The code is of a version of Python that we do not know."""


class OverBudget(Unreadable):
    """The code would take more than `BUDGET` steps to read."""


class Spender:
    """Counts the steps of a reading, and stops it at the budget."""

    steps = 0

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > BUDGET:
            raise OverBudget


class How(enum.Enum):
    """The kinds of statement that change an attribute or an item."""

    ASSIGNS = enum.auto()  # `a.b = c`
    AUGMENTS = enum.auto()  # `a.b += c`
    IN_PLACE = enum.auto()  # `a += c`, which changes the items of `a` if it is a container.
    DELETES = enum.auto()
    CALLS = enum.auto()  # `a.append(c)`. The scanner reports it as a `CallSite`.


class Store(NamedTuple):
    """A statement that changes one part of the object on a path."""

    path: Path
    part: Step
    how: How
    number: int  # Stores and calls are numbered together, in the order of the code.
    is_conditional: bool
    value: Value


@dataclass
class CallSite:
    """One call in the code. `method` is empty unless it is written as `target.method(...)`."""

    target: Value
    method: str
    args: list[Value]
    keywords: dict[str, Value]
    spread: Value = _NOTHING  # The items of `*args` and `**kwargs`.

    names: frozenset[str] = frozenset()  # Of the method, or of the variable that is called.
    is_on_super: bool = False  # Then `target` is `self`, and the method is that of a base class.
    is_conditional: bool = False
    sought: Value = _NOTHING  # What `getattr` may find. Its name may be a pattern: see `Lookup`.

    @functools.cached_property
    def passed(self) -> Value:
        return self.spread.union(*self.args, *self.keywords.values())

    def callback(self, function: Path) -> "CallSite":
        """Return the call that `map` or `submit` would make of one of its arguments."""
        one = frozenset([function])
        return CallSite(one, "", [], {}, _with_their_items(self.passed - one))


@dataclass
class Uses:
    """All that one function may do.

    The root of each path is a parameter, a variable of the closure, a global, an `IMPORT` or a
    `Result`.
    """

    calls: dict[int, CallSite] = field(default_factory=dict)
    stores: set[Store] = field(default_factory=set)
    loads: set[Path] = field(default_factory=set)  # Of attributes.
    # The attributes that it loads, and the items that it looks at, before it stores to them.
    read_first: set[Path] = field(default_factory=set)
    formatted: set[Path] = field(default_factory=set)  # By an f-string, or by `%`.
    loops: set[Path] = field(default_factory=set)  # What it iterates over.
    returns: set[Path] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)  # Variables of the closure, and globals.
    tested_first: set[str] = field(default_factory=set)  # Before it assigns them.
    steps: int = 0  # What scanning it took of the budget.

    def builds_a_hook(self, number: int) -> bool:
        """Tell whether the result of a call, such as a `partial`, is queued as a hook."""
        hooks = [call for call in self.calls.values() if not TAKES_A_HOOK.isdisjoint(call.names)]
        return any([path.root == Result(number) for call in hooks for path in call.passed])


class _Variable(NamedTuple):
    name: str
    scope: int | None  # The id of its code. `None` for the scanned function, or a global.


@dataclass(frozen=True)
class _Constant:
    value: Any


class _Method(NamedTuple):
    receiver: Value
    name: str


_SUPER = Path(_Constant(super))  # Stands beside `self`, in the value of `super()`.
_AUGMENTED = Path(_Constant(How.AUGMENTS))  # Stands beside the result of `+=` and the like.


@functools.lru_cache(maxsize=2048)
def uses_of(code: CodeType) -> Uses:
    """Scan a function, less any inner function that is only queued as a hook."""
    if sys.version_info[:2] > _NEWEST_PYTHON:
        raise Unreadable
    flow = _Flow()
    _Scanner(code, flow, None).run()
    return flow.uses(code)


class _Flow(Spender):
    """What the scanners of one function and of its inner ones have found, by local variable."""

    def __init__(self) -> None:
        # By variable, or `Result`. A variable that was given is here only once it is assigned.
        self.sources: dict[object, set[Path]] = defaultdict(set)
        self.found: dict[CodeType, Uses] = {}  # A function comes before those inside it.
        self.numbers = itertools.count()
        self._values: dict[object, set[Path]] = {}

    def uses(self, outermost: CodeType) -> Uses:
        """Join what the scanners have found, in terms of what the outermost function was given."""
        self._settle()
        hooks = self._connect_inner_functions()
        self._settle()
        uses = Uses(returns=set(self._given(self.found[outermost].returns)))
        for code in filter(hooks.__contains__, self.found):  # What is inside a hook is one too.
            hooks.update([each for each in code.co_consts if type(each) is CodeType])
        for found in [self.found[code] for code in self.found if code not in hooks]:
            for number, call in found.calls.items():
                call.target, call.spread = self._given(call.target), self._given(call.spread)
                call.args, call.sought = list(map(self._given, call.args)), self._given(call.sought)
                call.keywords = {name: self._given(each) for name, each in call.keywords.items()}
                uses.calls[number] = replace(call)  # A copy, without the cached `passed`.
            for store in found.stores:
                part, value = self._given_step(store.part), self._given(store.value)
                paths = [path for path in self._given([store.path]) if not path.wraps]
                uses.stores.update(store._replace(path=p, part=part, value=value) for p in paths)
            uses.loads |= self._given(found.loads)
            uses.formatted |= self._given(found.formatted)
            uses.read_first |= self._given(found.read_first)
            uses.loops |= self._given(found.loops)
            uses.assigned |= found.assigned.difference(parameters_of(outermost))
            uses.tested_first |= found.tested_first
        return replace(uses, steps=self.steps)

    def _settle(self) -> None:
        """Work out what each variable may hold, in terms of what the function was given."""
        has_grown = True
        while has_grown:
            has_grown = False
            for variable, sources in self.sources.items():
                known = self._values.setdefault(variable, set())
                paths = self._expand(sources)
                if len(known) > _MOST_PATHS:
                    paths = {Path(path.root, (DEEP,), path.wraps) for path in paths}
                has_grown |= not paths <= known
                known |= paths

    def _expand(self, paths: Iterable[Path]) -> set[Path]:
        """Replace the local variable at the root of each path by its possible values."""
        expanded = set[Path]()
        for path in paths:
            root = path.root
            if type(root) is _Method:  # It is not called, so it was an attribute after all.
                starts = self._expand(_then(root.receiver, Attribute(root.name)))
            else:
                is_local = type(root) is _Variable and root.scope is not None
                starts = {*self._values.get(root, ()), *([] if is_local else [Path(root)])}
            value = functools.reduce(_then, path.steps, frozenset(starts))
            expanded |= _wrapped(value, path.wraps)
            self.spend(1 + len(starts) * (1 + len(path.steps)) // 4)
        return expanded

    def _connect_inner_functions(self) -> set[CodeType]:
        """Pass inner functions their arguments, and take their results.

        Returns those that are only ever queued as hooks.
        """
        hooks, others = set[CodeType](), set[CodeType]()
        for number, call in [pair for each in self.found.values() for pair in each.calls.items()]:
            for code in [] if call.method else self._functions_in(call.target):
                others.add(code)
                positional = dict(zip(code.co_varnames, call.args, strict=False))
                for name, value in (positional | call.keywords).items():
                    self.sources[_Variable(name, id(code))] |= value
                self.sources[Result(number)] |= self.found[code].returns
            for code in self._functions_in(call.passed):
                if not TAKES_A_HOOK.isdisjoint(call.names):
                    hooks.add(code)
                    continue
                if "partial" in call.names:
                    self.sources[Result(number)].add(Path(code))
                for name in code.co_varnames[: code.co_argcount]:  # As by `map`, or by `submit`.
                    self.sources[_Variable(name, id(code))] |= _with_their_items(call.passed)
        return hooks - others

    def _functions_in(self, value: Value) -> list[CodeType]:
        return [path.root for path in self._expand(value) if type(path.root) is CodeType]

    def _given(self, paths: Iterable[Path]) -> Value:
        """Keep the paths that lead outside the function, and give their roots plain names."""
        outside = [path for path in self._expand(paths) if type(path.root) in (_Variable, Result)]
        named = [path._replace(root=getattr(path.root, "name", path.root)) for path in outside]
        return frozenset([p._replace(steps=tuple(map(self._given_step, p.steps))) for p in named])

    def _given_step(self, step: Step) -> Step:
        """Put a variable's plain name into a step.

        A variable tells an item's key only if it keeps the value that it was given.
        """
        if type(step) is not Item or type(step.variable) is not _Variable:
            return step
        is_fixed = step.variable.scope is None and step.variable not in self.sources
        return Item(variable=step.variable.name) if is_fixed else ANY


class _Scanner:
    """Runs one code object. For an inner function, `outer` has the variables around it."""

    def __init__(self, code: CodeType, flow: _Flow, outer: dict[str, _Variable] | None) -> None:
        self._code, self._flow = code, flow
        self._found = flow.found[code] = Uses()
        self._variables = {n: _Variable(n, id(code)) for n in code.co_varnames + code.co_cellvars}
        given = {name: _Variable(name, None) for name in parameters_of(code) + code.co_freevars}
        self._variables |= given if outer is None else outer
        self._stack: list[Value] = []
        self._ahead: dict[int, list[Value]] = {}  # The stack at each place that a jump leads to.
        self._keyword_names: tuple[str, ...] = ()
        self._stored_to: set[object] = set()  # So far. Owners, and owners with their parts.

    def run(self) -> None:
        for instruction in dis.get_instructions(self._code):
            self._flow.spend(_STEPS_OF_AN_INSTRUCTION)
            self._stack = _merged(self._stack, self._ahead.pop(instruction.offset, []))
            if instruction.opname not in dis.opmap:
                raise Unreadable
            (self._jump if instruction.opcode in dis.hasjrel else self._step)(instruction)
            if instruction.opname.startswith(_LEAVES):
                self._stack = []

    def _jump(self, instruction: dis.Instruction) -> None:
        """Follow a jump both ways, keeping the stack for its target until the scan is there."""
        if "_IF_" in instruction.opname:
            self._test(self._top())
        if (target := instruction.argval) > instruction.offset:
            effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=True)
            self._ahead[target] = _merged(_grown(self._stack, effect), self._ahead.get(target, []))
        if instruction.opname == "FOR_ITER":
            loop = self._take(_SLOTS_OF_A_LOOP)
            self._stack += [*loop, _then(loop[0], EACH)]
        else:
            self._grow(dis.stack_effect(instruction.opcode, instruction.arg, jump=False))

    def _step(self, instruction: dis.Instruction) -> None:
        """Do to the stack what one instruction would, and note what that loads or changes."""
        name, value = instruction.opname, instruction.argval
        effect = dis.stack_effect(instruction.opcode, instruction.arg)
        if name == "BINARY_OP" and instruction.argrepr == "[]":
            name = "BINARY_SUBSCR"
        if "_FAST" in name or name.endswith(("_DEREF", "_CLOSURE", "_GLOBAL")):
            # A global may come with the NULL of a call, which `_call` takes on either side.
            self._grow(effect - 1 if name == "LOAD_GLOBAL" else 0)
            self._use_variables(name, value)
        elif name.startswith("CALL") and not name.startswith("CALL_INTRINSIC"):
            self._call(name, instruction.arg or 0, effect)
        elif name.endswith(("_ATTR", "_METHOD", "_SUBSCR", "_SLICE")) and name != "BUILD_SLICE":
            self._use_a_part(name, value, effect)
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            load = self._inner_function if type(value) is CodeType else _constant
            self._stack.append(load(value))
        elif name == "IMPORT_NAME":
            level, names = [getattr(_only_root(each), "value", 0) for each in self._take(2)]
            module = "." * level + (value if names else value.partition(".")[0])
            self._stack.append(frozenset([Path(_Variable(IMPORT + module, None))]))
        elif name == "IMPORT_FROM":
            self._stack.append(_then(self._top(), Attribute(value)))
        elif name == "KW_NAMES":
            self._keyword_names = self._code.co_consts[instruction.arg or 0]
        elif name == "BINARY_OP":
            left, right = self._take(2)
            self._found.formatted |= right if instruction.argrepr == "%" else _NOTHING
            if instruction.argrepr.endswith("="):  # In place, if it is a container.
                self._store(left, ANY, How.IN_PLACE)
                self._stack.append(left | _copied(right) | {_AUGMENTED})
            else:
                self._stack.append(_copied(left | right))
        elif name != "PRECALL":  # CALL takes the arguments off the stack in its place.
            self._move(name, instruction.arg or 0, effect)

    def _move(self, name: str, number: int, effect: int) -> None:
        """Run an instruction that builds, unpacks or reorders."""
        if name == "COPY":
            values = self._take(number)
            self._stack += [*values, values[0]]
        elif name == "SWAP":
            deepest, *between, top = self._take(number)
            self._stack += [top, *between, deepest]
        elif name in ("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"):
            self._stack.append(self._take(1 - effect)[-1])
        elif name == "BUILD_SLICE":
            self._stack.append(_slice(self._take(1 - effect)))
        elif name.startswith("BUILD_") and name != "BUILD_STRING":
            self._stack.append(_wrapped(_NOTHING.union(*self._take(1 - effect))))
        elif name.startswith(("LIST_", "SET_", "DICT_", "MAP_")) and effect < 0:
            added = _NOTHING.union(*self._take(-effect))
            if not name.endswith(("_APPEND", "_ADD")):
                self._found.loops |= added
                added = _then(added, ANY)
            container, *above = self._take(number)
            self._stack += [container | _wrapped(added), *above]
        elif name.startswith("UNPACK_"):
            [packed] = self._take(1)
            self._found.loops |= packed
            self._stack += [_then(packed, ANY)] * (effect + 1)
        elif name == "GET_ANEXT":
            self._stack.append(_then(self._top(), EACH))
        elif name.startswith(_TESTS + _COMPUTES):
            operands = self._take(1 - effect)
            if name.startswith(_TESTS):
                self._test(_NOTHING.union(*operands))
            if name.startswith(("FORMAT_", "CONVERT_")):
                self._found.formatted |= operands[0]
            if name == "CONTAINS_OP":
                self._found.read_first |= _then(operands[-1] - self._stored_to, ANY)
            self._stack.append(_NOTHING)
        else:
            if name in ("GET_ITER", "GET_AITER", "GET_YIELD_FROM_ITER"):
                self._found.loops |= self._top()
            elif name in ("RETURN_VALUE", "YIELD_VALUE"):
                self._found.returns |= _wrapped(self._top(), int(name == "YIELD_VALUE"))
            self._grow(effect)

    def _use_variables(self, opname: str, names: Any) -> None:
        """Load, store or delete variables. From Python 3.13 on, one instruction can name two."""
        verbs = [word for word in opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
        if opname.startswith("LOAD_FROM"):
            self._take(1)
        for verb, name in zip(verbs, names if type(names) is tuple else [names], strict=False):
            variable = _Variable(name, None) if "_GLOBAL" in opname else self._variables[name]
            if verb == "LOAD":
                self._stack.append(frozenset([Path(variable)]))
            else:
                self._assign(variable, self._take(1)[0] if verb == "STORE" else _NOTHING)

    def _assign(self, variable: _Variable, value: Value) -> None:
        name, code = variable.name, self._code
        is_a_parameter = name in parameters_of(code) and name not in code.co_cellvars
        if variable.scope is None and is_a_parameter and not self._ahead:
            # As in `rows = list(rows)`, it is no longer what was given.
            variable = self._variables[name] = _Variable(name, id(code))
        elif variable.scope is None:
            self._found.assigned.add(name)
        self._flow.sources[variable] |= value

    def _test(self, value: Value) -> None:
        """Note the variables that are tested before they are assigned."""
        given = [p.root for p in value if type(p.root) is _Variable and p.root.scope is None]
        self._found.tested_first |= {each.name for each in given if each not in self._flow.sources}

    def _use_a_part(self, name: str, attribute: Any, effect: int) -> None:
        """Load, store or delete an attribute, an item or a slice."""
        step: Step = Attribute(attribute)
        if name == "LOAD_SUPER_ATTR":
            owner, effect = self._take(3)[-1] | {_SUPER}, effect + 2
        elif name.endswith(("_ATTR", "_METHOD")):
            [owner] = self._take(1)
        else:
            owner, *key = self._take(3 if name.endswith("_SLICE") else 2)
            step = _item(_slice(key) if len(key) == 2 else key[0])
        if name.startswith("DELETE"):
            self._store(owner, step, How.DELETES)
        elif name.startswith("STORE"):
            [value] = self._take(1)
            self._store(owner, step, How.AUGMENTS if _AUGMENTED in value else How.ASSIGNS, value)
            if type(step) is Item:
                self._put_into(owner, value)
        elif type(step) is Item:
            self._found.read_first |= _then(owner - self._stored_to, ANY)
            self._stack.append(_copied(owner) if step.is_a_slice else _then(owner, step))
        else:
            self._found.loads |= _then(owner, step)
            if (owner, step) not in self._stored_to:
                self._found.read_first |= _then(owner, step)
            self._stack.append(frozenset([Path(_Method(owner, attribute))]))
            self._grow(effect)

    def _store(self, owner: Value, part: Step, how: How, value: Value = _NOTHING) -> None:
        number, is_conditional = next(self._flow.numbers), bool(self._ahead)
        self._found.stores |= {Store(p, part, how, number, is_conditional, value) for p in owner}
        self._stored_to |= {*owner, (owner, part)}

    def _put_into(self, container: Value, items: Value) -> None:
        """Record the items that go into a local container, since they may come out again."""
        for path in container:
            if type(path.root) is _Variable and path.root.scope is not None:
                self._flow.sources[path.root] |= _wrapped(items, len(path.steps) + 1)

    def _call(self, name: str, count: int, effect: int) -> None:
        """Take a call and its arguments off the stack, record the call, and push its result."""
        is_spread = name == "CALL_FUNCTION_EX"
        if name == "CALL_KW":
            [[names]] = self._take(1)
            self._keyword_names = names.root.value
        first, second, *args = self._take(1 - effect if is_spread else count + 2)
        if first and second:  # A decorator, or a comprehension, with its one argument.
            args.insert(0, second)
        call = CallSite(first or second, "", args, {}, is_conditional=bool(self._ahead))
        if is_spread:
            call.args, call.spread = [], _then(_NOTHING.union(*args), ANY)
        for keyword in reversed(self._keyword_names):
            call.keywords[keyword] = args.pop()
        self._keyword_names = ()
        if type(method := _only_root(call.target)) is _Method:
            call.target, call.method = method
            call.is_on_super = _SUPER in call.target
            self._found.read_first |= _then(call.target - self._stored_to, ANY)
        call.names = frozenset([call.method or getattr(p.root, "name", "") for p in call.target])
        self._found.calls[number := next(self._flow.numbers)] = call
        self._stack.append(self._known_result(call) | {Path(Result(number))})

    def _known_result(self, call: CallSite) -> Value:
        """Return what a call would, if its name is a built-in function's or method's."""
        name = getattr(_item(call.args[1]), "key", None) if len(call.args) > 1 else None
        if call.names == {"getattr"} and type(name) is str:
            self._found.loads |= _then(call.args[0], Attribute(name))
            call.names |= {"hasattr"}  # Like that, it looks at no other attribute.
        if call.names >= {"getattr"} and call.args:  # A constant such as "on_" may start the name.
            starts = [c for c in self._code.co_consts if type(c) is str and c.endswith("_")]
            pattern = name if type(name) is str else "|".join(starts) + "?"
            call.sought = _then(call.args[0], Attribute(pattern))
        if call.names == {"super"} and self._code.co_argcount:
            return frozenset([Path(self._variables[self._code.co_varnames[0]]), _SUPER])
        if call.method in _ADDS_AN_ITEM | _ADDS_ITEMS:
            items = _then(call.passed, ANY) if call.method in _ADDS_ITEMS else call.passed
            self._put_into(call.target, items)
        if call.method in _METHODS:
            is_keyed = _METHODS[call.method] == 0 and call.args
            items = _then(call.target, _item(call.args[0]) if is_keyed else EACH)
            return _wrapped(items, _METHODS[call.method]).union(*call.args[1:])
        for name in sorted(call.names & _FUNCTIONS.keys()):
            self._found.loops |= call.passed if _FUNCTIONS[name] else _NOTHING
            return _wrapped(_then(call.passed, EACH), _FUNCTIONS[name])
        return _NOTHING

    def _inner_function(self, value: CodeType) -> Value:
        if value not in self._flow.found:
            shared = {n: self._variables.get(n, _Variable(n, id(value))) for n in value.co_freevars}
            _Scanner(value, self._flow, shared).run()
        return frozenset([Path(value)])

    def _top(self) -> Value:
        return self._stack[-1] if self._stack else _NOTHING

    def _take(self, count: int) -> list[Value]:
        """Pop that many values, the deepest first.

        An exception's handler starts with a stack that we do not know, so there may be too few.
        """
        return [self._stack.pop() if self._stack else _NOTHING for _ in range(count)][::-1]

    def _grow(self, count: int) -> None:
        self._stack = _grown(self._stack, count)


def _grown(stack: list[Value], count: int) -> list[Value]:
    """Return a stack with that many more values. A negative count takes some off."""
    return stack[:count] if count < 0 else stack + [_NOTHING] * count


def _then(value: Value, step: Step) -> Value:
    return frozenset(filter(None, [path.then(step) for path in value if _has_parts(path)]))


def _copied(value: Value) -> Value:
    """Return a new container of the same items."""
    return _wrapped(_then(value, ANY))


def _with_their_items(value: Value) -> Value:
    return value | _then(value, EACH)


def _wrapped(value: Value, times: int = 1) -> Value:
    return frozenset(path.wrapped(times) for path in value if not times or _has_parts(path))


def _has_parts(path: Path) -> bool:
    return type(path.root) not in (_Constant, CodeType)


def _constant(value: Any) -> Value:
    if type(value) is slice:
        value = WHOLE if value == slice(None) else SLICE
    return frozenset([Path(_Constant(value))])


def _slice(bounds: list[Value]) -> Value:
    return _constant(WHOLE if set(bounds) == {_constant(None)} else SLICE)


def _only_root(value: Value) -> Any:
    """Return the one variable, constant or method that a value is, or else `None`."""
    path = next(iter(value)) if len(value) == 1 else Path(None)
    return None if path.steps or path.wraps else path.root


def _item(key: Value) -> Item:
    if type(root := _only_root(key)) is _Constant:
        return root.value if type(root.value) is Item else item_under(root.value)
    return Item(variable=root) if type(root) is _Variable else ANY


def _merged(one: list[Value], other: list[Value]) -> list[Value]:
    """Join the stacks of two ways that meet. They are lined up at the top."""
    pairs = itertools.zip_longest(reversed(one), reversed(other), fillvalue=_NOTHING)
    return [first | second for first, second in pairs][::-1]
