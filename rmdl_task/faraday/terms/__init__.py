"""Source models. A term is one file in this folder, and one entry in `TERMS`."""

from .internal import Internal, ReversedInternal
from .profile import Profile
from .screen import Screen
from .slab import Slab
from .term import Term
from .thin import Thin

THIN, SCREEN, SLAB, INTERNAL = Thin(), Screen(), Slab(), Internal()
TERMS: dict[str, Term] = {term.name: term for term in (THIN, SCREEN, SLAB, INTERNAL)}
# What QU-fitting knows. Users add to it.
PROFILES: dict[str, Profile] = {**TERMS, ReversedInternal.name: ReversedInternal()}
