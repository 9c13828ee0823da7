"""The bits of the `flags` product."""

from enum import IntFlag

import numpy as np

FLAG_DTYPE = np.int32  # of every array, map and column of flags


class Flag(IntFlag):
    """Warnings about one spectrum's results. `MEANINGS` says what each means."""

    NO_DATA = 1
    FEW_CHANNELS = 2
    POOR_FIT = 4
    BEYOND_RANGE = 8
    AMBIGUOUS_RM = 16
    LEAKAGE = 32
    FAINT_STOKES_I = 64
    POOR_STOKES_I = 128
    CNN_UNTRAINED = 256
    CLEAN_LIMIT = 512
    OUTLIER = 1024
    UNPHYSICAL = 2048
    STOKES_I_TEMPLATE = 4096
    EDGE = 8192
    BLENDED = 16384
    RIPPLE = 32768
    RESIDUALS = 65536
    UNCLEANED = 131072


MEANINGS = {
    Flag.NO_DATA: "blank, masked, or under 4 channels",
    Flag.FEW_CHANNELS: "under 6 channels, or under half of them",
    Flag.POOR_FIT: "U-Net chi^2 is over 4 sigma too high",
    Flag.BEYOND_RANGE: "RM beyond phi_max, or a sidelobe of one",
    Flag.AMBIGUOUS_RM: "a distant RM fits almost as well",
    Flag.LEAKAGE: "leakage or a mirror image is, or may be, there",
    Flag.FAINT_STOKES_I: "I under S/N 5: no fraction, index free",
    Flag.POOR_STOKES_I: "I is no smooth power law, or is below P",
    Flag.CNN_UNTRAINED: "outside the trained range of the CNN",
    Flag.CLEAN_LIMIT: "RMCLEAN stopped at clean_max_iter",
    Flag.OUTLIER: "a channel of this spectrum was rejected",
    Flag.UNPHYSICAL: "an impossible index or fraction",
    Flag.STOKES_I_TEMPLATE: "P follows the measured I; fluxes are band means",
    Flag.EDGE: "off the image, or 2 beams from a blank",
    Flag.BLENDED: "may be mixed with a neighbour, or extended",
    Flag.RIPPLE: "gain errors show; the errors allow for them",
    Flag.RESIDUALS: "may be a calibration residual or a sidelobe",
    Flag.UNCLEANED: "extended, faint, and without the imager's PSF",
}
