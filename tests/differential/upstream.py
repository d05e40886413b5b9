"""What a program with scans gives when it is built without `enable`."""

from contextlib import suppress

from tests.differential.graph import Graph, settings

#: For a few scans with integer state, `Scan` fails to build a gradient. The reference checks ours.
BUILD_FAILURES = TypeError, ValueError


class Upstream:
    def __init__(self, expectation):
        case = expectation.case
        # The reference checks second derivatives, which upstream is slow to build.
        first_order = [positions for positions in case.derivatives if len(positions) == 1]
        with settings(enable=False):
            graph, gradients = Graph(expectation), {}
            with suppress(*BUILD_FAILURES):
                gradients |= dict(zip(first_order, graph.derivatives(first_order), strict=True))
            with suppress(*BUILD_FAILURES):
                in_integers = graph.gradients_in_integers(case.in_integers)
                gradients |= {(i,): gradient for i, gradient in in_integers.items()}
            results = graph.run(graph.compile_plainly([*graph.outputs, *gradients.values()]))
        self.outputs = results[: len(graph.outputs)]
        #: By the positions of the inputs that they are taken in.
        self.gradients = dict(zip(gradients, results[len(graph.outputs) :], strict=True))


def count_scans(expectation):
    """How many scans the outputs need, and how many of those `enable` takes over."""
    with settings(enable=False):
        scans = Graph(expectation).count_scans()
    with settings(enable=True):
        return {"scans": scans, "taken_over": scans - Graph(expectation).count_scans()}
