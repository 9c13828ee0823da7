"""The one way through a run: plan, tiles, workers, the output folder and resuming."""
