"""rm-lite's synthesis, RMCLEAN and peak map on Q.fits, U.fits and freq.txt. The argument is the channel noise."""

import sys

import dask
import dask.array as da
import numpy as np
from astropy.io import fits
from rm_lite.tools_3d.rmclean import run_rmclean_from_synth
from rm_lite.tools_3d.rmsynth import rmsynth_3d

if __name__ == "__main__":
    freq_hz = np.loadtxt("freq.txt")
    q, u = (da.from_array(fits.getdata(f"{name}.fits")[0].astype(np.float32), chunks=(-1, 50, -1)) for name in "QU")
    weights = np.full(len(freq_hz), float(sys.argv[1]) ** -2)
    with dask.config.set(scheduler="synchronous"):
        synthesis = rmsynth_3d(q, u, freq_hz, weights, phi_max_radm2=256, d_phi_radm2=1)
        cleaned = run_rmclean_from_synth(synthesis, auto_mask=5, auto_threshold=3, max_iter=1000)
        fits.writeto("rm_lite_rm.fits", cleaned.peak_rm_map.compute(), overwrite=True)
