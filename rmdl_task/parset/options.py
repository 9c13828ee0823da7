"""Every option, declared once. The parser, help, template, manual, CASA XML and Stimela cab are made from this."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from . import values
from .values import boolean, choice, integer, number, path


@dataclass(frozen=True)
class Option:
    """The declaration of one parset key."""

    name: str
    default: Any
    parse: Callable[[str], Any]
    kind: str  # path, text, float, int, bool or list: how CASA and Stimela should hold it
    section: str
    meaning: str
    unit: str = ""
    unset: str = ""  # what leaving it out means, where there is no default value
    shown_if: tuple[str, Any] | None = None  # in CASA it is a sub-parameter of this key, at this value
    per_band: bool = False  # whether it also takes a list with an entry for each band


def _section(name: str) -> Callable[..., Any]:
    """Returns a function that declares a field of `Settings` as an option of this section."""

    def option(default: Any, kind: str, parse: Callable[[str], Any], meaning: str, **more: Any) -> Any:
        parse = values.per_band(parse) if more.get("per_band") else parse
        return field(
            default=default, metadata={"parse": parse, "kind": kind, "section": name, "meaning": meaning, **more}
        )

    return option


_input, _search, _clean = _section("input"), _section("search"), _section("rmclean")
_networks, _output, _execution = _section("networks"), _section("output"), _section("execution")
_corrections, _qufit = _section("corrections"), _section("qufit")
_PAPER_UNET, _PAPER_CNN = ("unet_preset", "paper"), ("cnn_preset", "paper")
_IMAGE = "a FITS cube, a CASA image, or a glob or a text list of channel images"


@dataclass(frozen=True)
class Settings:
    """The value of every parset key. docs/reference/parset.md gives their meanings and units."""

    stokes_q: str | None = _input(None, "path", path, f"Stokes Q: {_IMAGE}", per_band=True)
    stokes_u: str | None = _input(None, "path", path, f"Stokes U: {_IMAGE}", per_band=True)
    stokes_i: str | None = _input(
        None, "path", path, "Stokes I, for fractional polarisation and the spectral index; optional", per_band=True
    )
    stokes_i_index: str | float | None = _input(
        None,
        "text",
        values.stokes_i_index,
        "If stokes_i is one image of the whole band (MFS): its spectral index, as a number or an image",
        unset="-0.7, with wider errors",
        per_band=True,
    )
    cube: str | None = _input(
        None, "path", path, "Instead of the three above: a file or glob with a Stokes axis", per_band=True
    )
    spectra: str | None = _input(
        None, "path", path, "Instead of images: a file or glob of text spectra, or of PolSpectra tables", per_band=True
    )
    join_bands: bool = _input(
        False, "bool", boolean, "Spectra that share a name are bands of one source, and are analysed together"
    )
    freq_file: str | None = _input(
        None,
        "path",
        path,
        "Channel frequencies, one a line; overrules a linear axis",
        unit="Hz",
        unset="from the header",
        per_band=True,
    )
    psf: str = _input(
        "auto",
        "text",
        values.psf,
        "The imager's PSFs, to correct uncleaned emission: auto takes those beside the images; a file or glob; or none",
        per_band=True,
    )
    noise_file: str | None = _input(
        None,
        "path",
        path,
        "The Q/U rms of each channel, one a line, in the unit of the Q cube",
        unset="measured",
        per_band=True,
    )
    noise_map: str | None = _input(
        None,
        "path",
        path,
        "An image of the noise over the field, of which only the shape is used; or a cube with the rms of each voxel",
        unset="measured, or uniform with noise_file",
        per_band=True,
    )
    region: tuple[int, ...] | None = _input(
        None,
        "list",
        values.box,
        "The box to process: x_min, y_min, x_max, y_max, from 0, ends included",
        unit="pixel",
        unset="whole image",
    )
    mask: str | None = _input(
        None,
        "path",
        path,
        "An image whose non-zero pixels are processed, or a DS9 or CRTF region file",
        unset="whole image",
    )
    positions: str | None = _input(
        None,
        "path",
        path,
        "A table of ra, dec and name: the rows of the catalogue, or the positions of text spectra",
        unset="peaks of polarised islands",
    )
    columns: tuple[str, ...] | None = _input(
        None,
        "list",
        values.columns,
        "Which column of a text spectrum or a table of positions is which: a title for each, or as in ra=x, dec=3",
        unset="by their titles",
    )
    check_stokes: bool = _input(
        True,
        "bool",
        boolean,
        "Refuse files whose Stokes label contradicts their key; false takes the planes of a cube as Q, U or I, Q, U",
    )
    fractional: bool | None = _input(
        None,
        "bool",
        boolean,
        "The cubes of Q and U are already divided by Stokes I",
        unset="from their unit, or their noise",
    )
    sources: str | None = _input(
        None,
        "path",
        path,
        "A table of sky positions, or DS9 points: only their spectra are taken from the cubes, for an RM grid",
        unset="every pixel",
    )
    background: str = _input(
        "annulus", "text", choice("annulus", "none"), "With sources, what is subtracted from each: annulus or none"
    )
    smooth_beam: tuple[float, float, float] | None = _input(
        None,
        "list",
        values.beam,
        "Smooth every channel to this beam first: a FWHM, or major, minor and the position angle in degrees",
        unit="arcsec",
        unset="the smallest common beam",
    )

    leakage_q: str | float | None = _corrections(
        None,
        "text",
        values.leakage,
        "The share of Stokes I that leaks into Q: a number, an image or a cube",
        per_band=True,
    )
    leakage_u: str | float | None = _corrections(None, "text", values.leakage, "The same for U", per_band=True)
    field_calibration: str = _corrections(
        "auto",
        "text",
        choice("auto", "none"),
        "auto removes the leakage and cross-hand phase that the compact sources of the field show, if any, and "
        "lowers the limit on mirror images in maps that show none; or none",
    )
    ionosphere: str | float | None = _corrections(
        None,
        "text",
        values.ionosphere,
        "The RM of the ionosphere, or a prediction by FRion or spinifex; it is removed after the leakage",
        unit="rad/m2",
        per_band=True,
    )
    band_edges: tuple[float, ...] | None = _corrections(
        None,
        "list",
        values.frequencies_hz,
        "Frequencies that part bands which were calibrated apart; each band gets its own angle and flux scale",
        unit="Hz",
        unset="from the files",
    )

    stages: tuple[str, ...] = _search(
        values.DEFAULT_STAGES,
        "list",
        values.stages,
        "Any of synthesis, rmclean, unet, cnn, qufit and pool; rmclean implies synthesis, and pool unet",
    )
    phi_max: float | None = _search(
        None,
        "float",
        number(0, 1e7),
        "Faraday depths are searched from minus to plus this",
        unit="rad/m2",
        unset="from the band",
    )
    phi_step: float | None = _search(
        None,
        "float",
        number(0, 1e6),
        "Sampling of Faraday depth in RM-Tools and in cubes",
        unit="rad/m2",
        unset="from the band",
    )
    threshold: float | None = _search(
        None,
        "float",
        number(0, 1e6, True),
        "S/N below which rmclean, unet, cnn and qufit leave a pixel blank; 0 processes all. pool heeds a higher one",
        unset="false-alarm rate 1e-4 a pixel",
    )
    leakage_window: float = _search(
        0.0,
        "float",
        number(0, 1e6, True),
        "Components nearer to RM 0 than this are taken as instrumental leakage, by unet, qufit and pool",
        unit="rad/m2",
    )
    leakage_limit: float | None = _search(
        None,
        "float",
        number(0, 1, True),
        "A component at RM 0 with less than this share of Stokes I may be leakage; 0 takes none for it",
        unset="0.01; 0.003 once leakage is removed; more where the field or a PolSpectra row shows more",
    )
    galactic_rm: str | float | tuple[float, float] = _search(
        "hutschenreuter",
        "text",
        values.galactic_rm,
        "The foreground: hutschenreuter, a HEALPix map, an image, an RM catalogue, a number as in 12.5 +- 3, or none",
        unit="rad/m2",
    )
    redshift: float | None = _search(
        None, "float", number(0, 20, True), "Of the source: residual RMs and dispersions are also given in its frame"
    )

    clean_cutoff: float = _clean(
        3.0, "float", number(0, 1e6), "RMCLEAN stops at this many times the local noise", unit="sigma"
    )
    clean_gain: float = _clean(0.1, "float", number(0, 1), "RMCLEAN loop gain")
    clean_max_iter: int = _clean(1000, "int", integer(1, 1_000_000), "Most RMCLEAN iterations a pixel")

    qufit_models: tuple[str, ...] = _qufit(
        values.QUFIT_MODELS,
        "list",
        values.qufit_models,
        "Terms thin, screen, slab and internal, sums of up to five such as slab+thin, or RM-Tools names such as m11",
    )
    qufit_max_width: float | None = _qufit(
        None, "float", number(0, 1e6), "The top of the prior on sigma and delta", unit="rad/m2", unset="from the band"
    )
    qufit_index: str = _qufit(
        "auto",
        "text",
        choice("auto", "tied", "free"),
        "tied: components follow Stokes I; free: each has its own index; auto: tied unless the data ask for another",
    )
    qufit_samples: tuple[str, ...] | None = _qufit(
        None, "list", values.items, "Where to save posterior samples, given as plot_positions are", unset="nowhere"
    )

    unet_preset: str = _networks(
        "fast", "text", choice("fast", "paper"), "fast, or paper: the published U-Net, trained on this observation"
    )
    unet_width: int = _networks(
        64, "int", integer(2, 256), "Channels in the first level of the paper U-Net", shown_if=_PAPER_UNET
    )
    unet_epochs: int = _networks(
        100, "int", integer(1, 100_000), "Training epochs of the paper U-Net", shown_if=_PAPER_UNET
    )
    unet_observed: int = _networks(
        80_000, "int", integer(50, 1_000_000), "Observed spectra that train the paper U-Net", shown_if=_PAPER_UNET
    )
    unet_simulated: int = _networks(
        20_000, "int", integer(10, 1_000_000), "Simulated spectra that train the paper U-Net", shown_if=_PAPER_UNET
    )
    unet_learning_rate: float = _networks(
        1e-5, "float", number(0, 1), "Initial learning rate of the paper U-Net", shown_if=_PAPER_UNET
    )
    cnn_preset: str = _networks(
        "fast", "text", choice("fast", "paper"), "fast, or paper: the published classifier, trained for this band"
    )
    cnn_width: int = _networks(
        64, "int", integer(2, 256), "Filters in each branch of the paper classifier", shown_if=_PAPER_CNN
    )
    cnn_epochs: int = _networks(
        100, "int", integer(1, 100_000), "Training epochs of the paper classifier", shown_if=_PAPER_CNN
    )
    cnn_training: int = _networks(
        100_000, "int", integer(50, 5_000_000), "Training examples of the paper classifier", shown_if=_PAPER_CNN
    )
    cnn_validation: int = _networks(
        30_000, "int", integer(10, 1_000_000), "Validation examples of the paper classifier", shown_if=_PAPER_CNN
    )
    cnn_spectral_index: str | float = _networks(
        "free",
        "text",
        values.spectral_index,
        "The polarised spectral index that the fast classifier assumes: free, or a number (0 for Q/I and U/I)",
    )
    train: bool | None = _networks(
        None,
        "bool",
        boolean,
        "Train on this observation, unless model_dir has a model for it; false uses the weights as they are",
        unset="true for paper, false for fast",
    )
    model_dir: str | None = _networks(
        None, "path", path, "Where trained models are kept and reused", unset="models, inside out_dir"
    )

    out_dir: str = _output("rmdl_out", "path", path, "Folder for the products")
    prefix: str = _output("", "text", values.prefix, "Put before the name of each product")
    overwrite: bool = _output(False, "bool", boolean, "Replace a finished run that had other inputs or settings")
    write_cubes: bool | tuple[str, ...] = _output(
        False,
        "list",
        values.cubes,
        "Also write Faraday-depth cubes: true for all of them, or a list such as [FDF_clean_tot, unet_restored_tot]",
    )
    catalogue: bool = _output(True, "bool", boolean, "Write an RMTable catalogue")
    catalogue_threshold: float | None = _output(
        None,
        "float",
        number(0, 1e6),
        "S/N from which an island gets a row in the catalogue",
        unset="0.2 false rows a field",
        shown_if=("catalogue", True),
    )
    apertures: str | None = _output(
        None,
        "path",
        path,
        "A DS9 or CRTF region file: each gets a row in apertures.fits and a structure function. On maps, implies pool",
    )
    plots: bool = _output(True, "bool", boolean, "Draw figures and write the report page")
    plot_positions: tuple[str, ...] | None = _output(
        None,
        "list",
        values.items,
        "Where to draw spectra: each is a pixel, 120 45, an ICRS position, 90.43d -39.99d, or the name of a source",
        unset="the brightest",
        shown_if=("plots", True),
    )

    device: str = _execution("auto", "text", values.device, "auto, cpu, cuda or cuda:N")
    workers: int | None = _execution(None, "int", integer(1, 4096), "Processes on this machine", unset="all cores")
    memory_limit: str = _execution(
        "4GB",
        "text",
        values.memory,
        "For arrays, on this machine or on each Dask thread; the libraries add about 400 MB a process",
    )
    scheduler: str | None = _execution(
        None,
        "text",
        values.scheduler,
        "A Dask scheduler address, or a YAML file with cluster_class and cluster_kwargs",
        unset="this machine",
    )
    seed: int = _execution(0, "int", integer(0, 2**31), "The same seed gives the same products")

    @property
    def corrects_leakage(self) -> bool:
        """Whether `leakage_q` or `leakage_u` is given."""
        return self.leakage_q is not None or self.leakage_u is not None


# These change how a run is carried out or where it is put, but no value in any product.
PRACTICAL_KEYS = ("out_dir", "overwrite", "workers", "memory_limit", "scheduler", "device")
# These change only what is made from the finished maps.
PRESENTATION_KEYS = ("catalogue", "plots", "plot_positions")

OPTIONS = {entry.name: Option(entry.name, entry.default, **entry.metadata) for entry in fields(Settings)}
SECTIONS = {
    section: [option for option in OPTIONS.values() if option.section == section]
    for section in dict.fromkeys(option.section for option in OPTIONS.values())
}
