"""What a function may do with the objects that it can reach, read from its bytecode.

Source is not always there, and a lambda cannot be found in it. So `scanning` runs the bytecode
once, on a stack that holds paths in place of values. For `order.lines[0].quantity -= 1`, it finds
that `quantity` is assigned on an item of the attribute `lines` of the variable `order`. `scopes`
then puts real objects behind the variables, and `paths` follows a path through them. None of the
user's code is run for any of this, not even a property.

A call is followed into the user's own code, also through `super()`. For the clean slate, so is a
call of a class, whose result a bare instance stands for, and one that `getattr` or a local import
leads to.

The answer ignores the order of statements and their conditions. It says what the function may do.
"""
