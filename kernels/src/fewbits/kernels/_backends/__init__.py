"""The three implementations of every operator, their arguments, and the choice between them."""
