"""What a run asks of Python and the operating system, for the sake of speed alone."""
