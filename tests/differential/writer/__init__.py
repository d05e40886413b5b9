"""Write the source of a random, well-typed program. Hypothesis makes every choice.

The first alternative of each choice is the simplest, so that a failing program shrinks well. Each
module extends the writer by one kind of statement.
"""
