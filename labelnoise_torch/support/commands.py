"""What the parts of the ``labelnoise`` command share. It needs no torch."""


class CommandError(Exception):
    """A problem that the user can fix, told in one line."""
