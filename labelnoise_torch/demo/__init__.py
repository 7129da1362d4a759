"""The demonstrations behind the ``labelnoise`` command."""
