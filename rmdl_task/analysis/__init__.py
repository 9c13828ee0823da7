"""What is done to one batch of spectra: corrections, detection and the stages."""
