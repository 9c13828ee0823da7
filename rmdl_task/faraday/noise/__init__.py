"""The noise of a field: its model, and how it is measured."""
