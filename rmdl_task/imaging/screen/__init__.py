"""The statistics of a Faraday screen, from the RMs of pixels or of background sources."""
