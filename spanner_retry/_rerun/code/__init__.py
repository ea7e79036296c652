"""What a function may do with the objects that it can reach, read from its bytecode.

Source is not always there, and a lambda cannot be found in it. So `scanning` runs the bytecode
once, on a stack that holds paths in place of values. For `order.lines[0].quantity -= 1`, it finds
that `quantity` is assigned on an item of the attribute `lines` of the variable `order`. `scopes`
follows calls into the user's own code, and rewrites each path to start from something that the
outermost function was given. `binding` puts the objects of one call behind those paths. None of
the user's code is run for any of this, not even a property.

What is read holds none of the user's objects, so it is cached. It depends on them only in which
function each call site leads to. `binding` looks those up again for each call, and a cached result
is used only if they all come out as before.

`getattr` and local imports are followed only on request, since what they lead to is a guess.

The answer ignores the order of statements and their conditions. It says what the function may do.
"""
