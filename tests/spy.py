"""What a measured loss saw. A plain list would be put back with the rest of its state."""


class Spy:
    def __init__(self):
        self.items = []

    def __call__(self, item):
        self.items.append(item)


Spy.__module__ = "builtins"  # objects of the standard library are not entered
