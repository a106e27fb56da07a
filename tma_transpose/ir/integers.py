"""Rounding."""


def ceil_div(count: int, step: int) -> int:
    return (count + step - 1) // step


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def floor_power_of_two(count: int) -> int:
    """At least 1, so that no budget rounds a tile to zero."""
    return 1 << max(count, 1).bit_length() - 1


def ceil_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def is_power_of_two(count: int) -> bool:
    return count == floor_power_of_two(count)
