"""Size limits that are enforced both on the settings and in the code that allocates memory."""

from bridgematch.errors import InputError

# Per marginal of an exact optimal transport plan. The solver needs about 40 bytes for each pair.
MAX_PLAN_SAMPLE_COUNT = 15_000
MAX_SOLVER_STEPS = 10_000
MAX_NETWORK_DEPTH = 100
# Per array whose size depends on a setting. This is 17 GB in float32.
MAX_ELEMENT_COUNT = 2**32


def check_element_count(description: str, element_count: int, advice: str) -> None:
    """Reject an array of more than `MAX_ELEMENT_COUNT` elements before it is allocated.

    Args:
        description: The array, or the settings that determine its size.
        element_count: The number of elements that it would have.
        advice: A sentence that says which setting to change.
    """
    if element_count > MAX_ELEMENT_COUNT:
        raise InputError(
            f"{description} would hold {element_count:.2g} elements; "
            f"the limit is {MAX_ELEMENT_COUNT:.2g}. {advice}"
        )
