"""The demonstrations behind the ``labelnoise`` command."""


class DemoError(Exception):
    """A problem that the user can fix, told in one line."""
