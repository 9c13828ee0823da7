"""Everything that touches RM-Tools."""
