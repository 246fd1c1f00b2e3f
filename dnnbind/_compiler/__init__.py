"""`compile`: from a function, through a graph of problems, to one planned program."""
