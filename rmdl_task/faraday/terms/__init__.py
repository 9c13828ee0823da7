"""The terms of the model, Q + iU = sky terms + instrument terms + noise. Each is one file here, and one entry below."""

from .artefact import Artefact
from .band_step import BandStep
from .cross_hand import CrossHand
from .instrumental import InstrumentTerm
from .internal import Internal, ReversedInternal
from .leakage import Leakage
from .ripple import Ripple
from .screen import Screen
from .sky import SkyTerm
from .slab import Slab
from .spike import Spike
from .thin import Thin

THIN, SCREEN, SLAB, INTERNAL = Thin(), Screen(), Slab(), Internal()
LEAKAGE, CROSS_HAND = Leakage(), CrossHand()
_TABLE = (THIN, SCREEN, SLAB, INTERNAL, LEAKAGE, CROSS_HAND, BandStep(), Ripple(), Artefact(), Spike())

SKY_TERMS: dict[str, SkyTerm] = {term.name: term for term in _TABLE if isinstance(term, SkyTerm)}
INSTRUMENT_TERMS: dict[str, InstrumentTerm] = {term.name: term for term in _TABLE if isinstance(term, InstrumentTerm)}
# What `qufit_models` can name. Users add to it.
QU_TERMS: dict[str, SkyTerm] = {**SKY_TERMS, ReversedInternal.name: ReversedInternal()}
