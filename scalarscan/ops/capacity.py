"""The sizes past which compiling would seem to hang, and the errors that say so at once."""

MAX_STATE_SIZE = 256
MAX_NESTING_DEPTH = 32
MAX_DERIVATIVE_ORDER = 8


def check_state_size(role: str, size: int) -> None:
    if size > MAX_STATE_SIZE:
        raise ValueError(
            f"{role} has {size} members, and a loop can carry at most {MAX_STATE_SIZE}. Make "
            "members that do not interact elements of one tensor, or hold them in an array and "
            "pass elementwise=False to fori_loop, while_loop, fold or accumulate."
        )


def check_nesting_depth(name: str, depth: int) -> None:
    if depth > MAX_NESTING_DEPTH:
        raise ValueError(
            f"{name} is nested more than {MAX_NESTING_DEPTH} loops and branches deep. Both arms "
            "of a cond are traced, so a function that calls itself in one never ends: write it "
            "as a while_loop. Write a long chain of alternatives with pt.switch."
        )


def check_derivative_order(name: str, order: int) -> None:
    if order > MAX_DERIVATIVE_ORDER:
        raise ValueError(
            f"This is a derivative of order {order} of {name}, and the highest is "
            f"{MAX_DERIVATIVE_ORDER}. For more Taylor coefficients, carry their recurrence in "
            "the state."
        )
