"""A fixed sample of the random programs agrees with plain Python, and faulty code does not."""

from functools import cache

import pytest

import scalarscan as ss
from scalarscan.frontend import axis
from scalarscan.targets.arrays.masked import MaskedArrays
from scalarscan.targets.cpu.simd.group import Group
from tests.differential.compare import check, expect
from tests.differential.drawing import draw_case
from tests.differential.expectation import Expectation
from tests.helpers import whole_graphs_on

SEED = 0
NUMBERS = range(18)


@cache
def expectation(number):
    return Expectation(draw_case(SEED, number))


@pytest.mark.parametrize("number", NUMBERS)
def test_random_program(number, mode):
    print(f"python -m tests.differential --seed {SEED} --first {number} --count 1 --shrink")
    print(expectation(number).case)
    check(expectation(number), mode)


@pytest.mark.parametrize(
    ("runner", "numbers"),
    [("interpreter", range(10)), ("cpu", (4, 6)), ("cuda-on-host", (4, 6)), ("cuda", range(10))],
)
def test_random_programs_over_rows(runner, numbers):
    with_kernels = 0
    for number in numbers:
        print(f"python -m tests.differential --kind rows --seed {SEED} --first {number} --count 1")
        with whole_graphs_on(runner) as mode:
            check(expected := expect(draw_case(SEED, number, "rows")), mode)
        with_kernels += expected.tally["with_kernels"]
    assert with_kernels >= len(numbers) / 2


@pytest.mark.parametrize("number", [0, 1, 2, 14])
def test_random_programs_with_arrays_in_loops(number):
    print(f"python -m tests.differential --kind arrays --seed {SEED} --first {number} --count 1")
    check(expected := expect(draw_case(SEED, number, "arrays")), ss.mode("cpu"))
    assert expected.tally["array_programs"] == 1


def test_few_elements_escape_the_comparison():
    # A program that must be refused has no elements.
    compared = [each for each in map(expectation, NUMBERS) if not each.case.lacks]
    assert sum(each.is_defined.mean() for each in compared) > 0.95 * len(compared)
    assert sum(each.is_smooth.mean() for each in compared) > 0.7 * len(compared)


def check_all_that_use(construct, target="scan"):
    for number in range(1000):
        if construct in draw_case(SEED, number).source:
            check(expectation(number), ss.mode(target))


def test_it_catches_a_mask_dropped_from_the_state(monkeypatch):
    """Elements that have finished take the steps of those that have not."""
    loop = MaskedArrays._loop

    def unmasked(self, op, operands, mask):
        n_steps, *rest = operands
        return loop(self, op, [n_steps.max(keepdims=True), *rest], mask)

    monkeypatch.setattr(MaskedArrays, "_loop", unmasked)
    with pytest.raises(AssertionError, match="is wrong in"):
        check_all_that_use("_loop")


def test_it_catches_a_mask_dropped_from_an_arm(monkeypatch):
    """An error counts even in an element that does not take the arm."""
    evaluate = MaskedArrays.evaluate
    monkeypatch.setattr(
        MaskedArrays, "evaluate", lambda self, graph, xs, mask=None: evaluate(self, graph, xs)
    )
    with pytest.raises(RuntimeError, match="did not finish"):
        check_all_that_use("'raise'")


def test_it_catches_a_mask_dropped_from_the_lanes(monkeypatch, uncached):
    """On the CPU, a lane that has finished does not keep its result."""
    steps = Group.steps

    def unmasked(self, op, operands, mask, used, *bounds):
        return steps(self, op, operands, mask, [False] * len(used), *bounds)

    monkeypatch.setattr(Group, "steps", unmasked)
    with pytest.raises(AssertionError, match="is wrong in"):
        check_all_that_use("_loop", "cpu")


def test_it_catches_swapped_combine_operands(monkeypatch):
    trace_combine = axis._trace_combine

    def swapped(rows, combine, kinds):
        return trace_combine(rows, lambda earlier, later: combine(later, earlier), kinds)

    monkeypatch.setattr(axis, "_trace_combine", swapped)
    with pytest.raises(AssertionError, match="is wrong in"):
        check_all_that_use("ss.associative_")
