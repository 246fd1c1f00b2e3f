"""The dispatcher: from an operation's arguments to a plan, and from a plan to a launch."""
