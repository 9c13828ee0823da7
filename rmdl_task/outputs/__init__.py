"""The sinks of results: maps, tables, the catalogue, region files, figures and the report."""
