"""Runs a function of integers once, and writes down what it did with them as straight-line code.

Each comparison becomes a guard. Wherever all the guards hold, the function would take the same branches, so the code
gives its result, in a few microseconds. A use that cannot be followed, such as an index or a hash, fixes the number.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Result = TypeVar("Result")
ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul},
    **{"/": operator.truediv, "//": operator.floordiv, "%": operator.mod},
}
# Lines in order, each a format and the names of its operands. A guard has no name of its own.
Tape = dict[tuple[str, tuple[str, ...]], tuple[str, "Symbol"] | None]


def _operator(sign: str, is_reflected: bool = False) -> Callable[["Symbol", Any], Any]:
    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, int | float | Symbol):
            return NotImplemented
        return _arithmetic(sign, other, self) if is_reflected else _arithmetic(sign, self, other)

    return method


class Symbol:
    """It is no subclass of int, since functions written in C would then read its value with no guard."""

    def __init__(self, value: Any, name: str, tape: Tape) -> None:
        self.value, self.name, self.tape = value, name, tape

    __add__ = __radd__ = _operator("+")
    __mul__ = __rmul__ = _operator("*")
    __sub__, __rsub__ = _operator("-"), _operator("-", is_reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", is_reflected=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", is_reflected=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", is_reflected=True)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __eq__(self, other: object) -> bool:
        return _is_equal(self, other) if isinstance(other, int | float | Symbol) else NotImplemented

    def __lt__(self, other: Any) -> bool:
        return _is_less(self, other)

    def __gt__(self, other: Any) -> bool:
        return _is_less(other, self)

    def __le__(self, other: Any) -> bool:
        return not _is_less(other, self)

    def __ge__(self, other: Any) -> bool:
        return not _is_less(self, other)

    def __bool__(self) -> bool:
        return not _is_equal(self, 0)

    def __index__(self) -> int:
        _is_equal(self, self.value)
        return operator.index(self.value)

    def __int__(self) -> int:
        return operator.index(_written("int({})", int(self.value), self) if type(self.value) is float else self)

    def __hash__(self) -> int:
        return hash(self.__index__())

    def bit_length(self) -> int:
        return int(_written("{}.bit_length()", self.value.bit_length(), self))

    def __repr__(self) -> str:
        """For messages, on which no result depends."""
        return repr(self.value)


def gcd(*numbers: Any) -> int:
    """As `math.gcd`, which would fix a Symbol."""
    if Symbol not in map(type, numbers):
        return math.gcd(*numbers)
    numbers = tuple(map(_plain, numbers))
    symbols = {n.name: n for n in numbers if type(n) is Symbol}
    known = math.gcd(*(n for n in numbers if type(n) is not Symbol))
    if known == 1 or not symbols:
        return known
    operands = [*symbols.values(), *[known] * bool(known)]
    found: int = _written(f"gcd({', '.join(['{}'] * len(operands))})", math.gcd(*map(_value, operands)), *operands)
    return int(found) if known else found  # a constant has few divisors, and all that follows from one is known


def replay(function: Callable[..., Result], numbers: Sequence[int]) -> Callable[..., Result | None]:
    """Gives what `function` would, or None for numbers on which it might act otherwise than on these.

    Its result is a tuple, which may hold tuples. Whatever in them is no Symbol is the same for all numbers.
    """
    tape: Tape = {}
    names = [f"n{place}" for place in range(len(numbers))]
    result = function(*(Symbol(number, name, tape) for number, name in zip(numbers, names, strict=True)))
    needed: set[str] = set()
    scope: dict[str, Any] = {"gcd": math.gcd, "inf": math.inf}
    lines = [f"return {_spelt(result, needed, scope) or _kept(result, scope)}"]
    for (form, operands), named in reversed(tape.items()):
        if named is None or named[0] in needed:
            needed.update(operands)
            text = form.format(*operands)
            lines.append(f"if not {text}: return None" if named is None else f"{named[0]} = {text}")
    exec("\n    ".join([f"def replayed({', '.join(names)}):", *reversed(lines)]), scope)
    replayed: Callable[..., Result | None] = scope["replayed"]
    return replayed


def _spelt(result: Any, names: set[str], scope: dict[str, Any]) -> str | None:
    """None if it has no Symbol."""
    if type(result) is Symbol:
        names.add(result.name)
        return result.name
    if not isinstance(result, tuple) or not any(spelt := [_spelt(item, names, scope) for item in result]):
        return None
    items = "".join(f"{text or _kept(item, scope)}, " for text, item in zip(spelt, result, strict=True))
    return f"{'' if type(result) is tuple else _kept(type(result), scope)}({items})"


def _kept(constant: Any, scope: dict[str, Any]) -> str:
    if type(constant) is int:
        return str(constant)
    scope[name := f"k{len(scope)}"] = constant
    return name


def _value(number: Any) -> Any:
    return number.value if type(number) is Symbol else number + 0  # a bool becomes an int


def _name(number: Any) -> str:
    return number.name if type(number) is Symbol else f"({_value(number)!r})"


def _plain(number: Any) -> Any:
    """An int, if a guard has fixed it."""
    return number.value if type(number) is Symbol and number.name == _name(number.value) else number


def _written(form: str, value: Any, *operands: Any) -> Any:
    tapes = [n.tape for n in map(_plain, operands) if type(n) is Symbol]
    if not tapes:
        return value
    name = f"v{len(tapes[0])}"
    named = tapes[0].setdefault((form, tuple(map(_name, operands))), (name, Symbol(value, name, tapes[0])))
    assert named is not None
    return _plain(named[1])


def _guard(sign: str, a: Any, b: Any) -> None:
    tapes = [n.tape for n in map(_plain, (a, b)) if type(n) is Symbol]
    if tapes and _name(a) != _name(b):
        tapes[0][f"{{}} {sign} {{}}", (_name(a), _name(b))] = None


def _is_less(a: Any, b: Any) -> bool:
    _guard("<" if (is_less := bool(_value(a) < _value(b))) else ">=", a, b)
    return is_less


def _is_equal(a: Symbol, b: Any) -> bool:
    _guard("==" if (is_equal := bool(a.value == _value(b))) else "!=", a, b)
    if is_equal and type(a.value) is type(_value(b)):
        # One name serves both from here on, and a constant's sorts first.
        a.name = min(a.name, _name(b))
        if type(b) is Symbol:
            b.name = a.name
    return is_equal


def _arithmetic(sign: str, a: Any, b: Any) -> Any:
    if sign in ("/", "//", "%") and not b:
        raise ZeroDivisionError("division by zero")
    value, x, y = ARITHMETIC[sign](_value(a), _value(b)), _name(a), _name(b)
    if (sign, y) in (("+", "(0)"), ("-", "(0)"), ("*", "(1)")) or (sign, x) in (("+", "(0)"), ("*", "(1)")):
        return _plain(a if y == ("(1)" if sign == "*" else "(0)") else b)
    if type(value) is int:
        if (sign, y) == ("//", "(1)"):
            return _plain(a)
        is_zero = (sign, y) in (("*", "(0)"), ("%", "(1)")) or (x == "(0)" and sign != "-")
        if is_zero or (x == y and sign not in ("+", "*")):
            return value
    return _written(f"{{}} {sign} {{}}", value, *(sorted((a, b), key=_name) if sign in ("+", "*") else (a, b)))
