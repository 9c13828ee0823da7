"""The helpers of `rmdl_tools`: the demo, the injection test, and plots of a finished run."""
