"""Source models. A term is one file in this folder, and one entry in `TERMS`."""

from .screen import Screen
from .slab import Slab
from .term import Term
from .thin import Thin

THIN, SCREEN, SLAB = Thin(), Screen(), Slab()
TERMS: dict[str, Term] = {term.name: term for term in (THIN, SCREEN, SLAB)}
