"""The noise over the field: its level by channel and position, and its correlation between channels and pixels."""
