<?xml version="1.0" encoding="UTF-8"?>
<!-- Made by: rmdl_tools casa-xml -->
<casaxml xmlns="http://casa.nrao.edu/schema/psetTypes.html">
  <task type="function" name="rmdl" category="analysis">
    <shortdescription>RM synthesis, U-Net Faraday deconvolution and complexity classification</shortdescription>
    <description>RM synthesis, U-Net Faraday deconvolution and complexity classification. The parameters are the keys of an rmdl_task parset.</description>
    <input>
      <param type="string" name="parset">
        <shortdescription>A parset to start from; parameters that differ from their defaults overrule it</shortdescription>
        <description>A parset to start from; parameters that differ from their defaults overrule it.</description>
        <value type="string" />
      </param>
      <param type="any" name="stokes_q">
        <shortdescription>Stokes Q: a FITS cube, a CASA image, or a glob or a text list of channel images</shortdescription>
        <description>Stokes Q: a FITS cube, a CASA image, or a glob or a text list of channel images. Several bands take a list.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="any" name="stokes_u">
        <shortdescription>Stokes U: a FITS cube, a CASA image, or a glob or a text list of channel images</shortdescription>
        <description>Stokes U: a FITS cube, a CASA image, or a glob or a text list of channel images. Several bands take a list.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="any" name="stokes_i">
        <shortdescription>Stokes I, for fractional polarisation and the spectral index; optional</shortdescription>
        <description>Stokes I, for fractional polarisation and the spectral index; optional. Several bands take a list.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="any" name="stokes_i_index">
        <shortdescription>If stokes_i is one image of the whole band (MFS): its spectral index, as a number or an image</shortdescription>
        <description>If stokes_i is one image of the whole band (MFS): its spectral index, as a number or an image. Several bands take a list. Default: -0.7, with wider errors.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="any" name="cube">
        <shortdescription>Instead of the three above: a file or glob with a Stokes axis</shortdescription>
        <description>Instead of the three above: a file or glob with a Stokes axis. Several bands take a list.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="any" name="spectra">
        <shortdescription>Instead of images: a file or glob of text spectra, or of PolSpectra tables</shortdescription>
        <description>Instead of images: a file or glob of text spectra, or of PolSpectra tables. Several bands take a list.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="bool" name="join_bands">
        <shortdescription>Spectra that share a name are bands of one source, and are analysed together</shortdescription>
        <description>Spectra that share a name are bands of one source, and are analysed together. Default: false.</description>
        <value type="bool">False</value>
      </param>
      <param type="any" name="freq_file">
        <shortdescription>Channel frequencies, one a line; overrules a linear axis</shortdescription>
        <description>Channel frequencies, one a line; overrules a linear axis (Hz). Several bands take a list. Default: from the header.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="any" name="psf">
        <shortdescription>The imager`s PSFs, to correct uncleaned emission: auto takes those beside the images; a file or glob; or none</shortdescription>
        <description>The imager`s PSFs, to correct uncleaned emission: auto takes those beside the images; a file or glob; or none. Several bands take a list. Default: auto.</description>
        <any type="variant" />
        <value type="string">auto</value>
      </param>
      <param type="any" name="noise_file">
        <shortdescription>The Q/U rms of each channel, one a line, in the unit of the Q cube</shortdescription>
        <description>The Q/U rms of each channel, one a line, in the unit of the Q cube. Several bands take a list. Default: measured.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="any" name="noise_map">
        <shortdescription>An image of the noise over the field, of which only the shape is used; or a cube with the rms of each voxel</shortdescription>
        <description>An image of the noise over the field, of which only the shape is used; or a cube with the rms of each voxel. Several bands take a list. Default: measured, or uniform with noise_file.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="any" name="region">
        <shortdescription>The box to process: x_min, y_min, x_max, y_max, from 0, ends included</shortdescription>
        <description>The box to process: x_min, y_min, x_max, y_max, from 0, ends included (pixel). Default: whole image.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="string" name="mask">
        <shortdescription>An image whose non-zero pixels are processed, or a DS9 or CRTF region file</shortdescription>
        <description>An image whose non-zero pixels are processed, or a DS9 or CRTF region file. Default: whole image.</description>
        <value type="string" />
      </param>
      <param type="string" name="positions">
        <shortdescription>A table of ra, dec and name: the rows of the catalogue, or the positions of text spectra</shortdescription>
        <description>A table of ra, dec and name: the rows of the catalogue, or the positions of text spectra. Default: peaks of polarised islands.</description>
        <value type="string" />
      </param>
      <param type="any" name="columns">
        <shortdescription>Which column of a text spectrum or a table of positions is which: a title for each, or as in ra=x, dec=3</shortdescription>
        <description>Which column of a text spectrum or a table of positions is which: a title for each, or as in ra=x, dec=3. Default: by their titles.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="bool" name="check_stokes">
        <shortdescription>Refuse files whose Stokes label contradicts their key; false takes the planes of a cube as Q, U or I, Q, U</shortdescription>
        <description>Refuse files whose Stokes label contradicts their key; false takes the planes of a cube as Q, U or I, Q, U. Default: true.</description>
        <value type="bool">True</value>
      </param>
      <param type="any" name="fractional">
        <shortdescription>The cubes of Q and U are already divided by Stokes I</shortdescription>
        <description>The cubes of Q and U are already divided by Stokes I. Default: from their unit, or their noise.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="string" name="sources">
        <shortdescription>A table of sky positions, or DS9 points: only their spectra are taken from the cubes, for an RM grid</shortdescription>
        <description>A table of sky positions, or DS9 points: only their spectra are taken from the cubes, for an RM grid. Default: every pixel.</description>
        <value type="string" />
      </param>
      <param type="string" name="background">
        <shortdescription>With sources, what is subtracted from each: annulus or none</shortdescription>
        <description>With sources, what is subtracted from each: annulus or none. Default: annulus.</description>
        <value type="string">annulus</value>
      </param>
      <param type="any" name="smooth_beam">
        <shortdescription>Smooth every channel to this beam first: a FWHM, or major, minor and the position angle in degrees</shortdescription>
        <description>Smooth every channel to this beam first: a FWHM, or major, minor and the position angle in degrees (arcsec). Default: the smallest common beam.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="any" name="leakage_q">
        <shortdescription>The share of Stokes I that leaks into Q: a number, an image or a cube</shortdescription>
        <description>The share of Stokes I that leaks into Q: a number, an image or a cube. Several bands take a list.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="any" name="leakage_u">
        <shortdescription>The same for U</shortdescription>
        <description>The same for U. Several bands take a list.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="string" name="field_calibration">
        <shortdescription>auto removes the leakage and cross-hand phase that the compact sources of the field show, if any, and lowers the limit on mirror images in maps that show none; or none</shortdescription>
        <description>auto removes the leakage and cross-hand phase that the compact sources of the field show, if any, and lowers the limit on mirror images in maps that show none; or none. Default: auto.</description>
        <value type="string">auto</value>
      </param>
      <param type="any" name="ionosphere">
        <shortdescription>The RM of the ionosphere, or a prediction by FRion or spinifex; it is removed after the leakage</shortdescription>
        <description>The RM of the ionosphere, or a prediction by FRion or spinifex; it is removed after the leakage (rad/m2). Several bands take a list.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="any" name="band_edges">
        <shortdescription>Frequencies that part bands which were calibrated apart; each band gets its own angle and flux scale</shortdescription>
        <description>Frequencies that part bands which were calibrated apart; each band gets its own angle and flux scale (Hz). Default: from the files.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="any" name="stages">
        <shortdescription>Any of synthesis, rmclean, unet, cnn, qufit and pool; rmclean implies synthesis, and pool unet</shortdescription>
        <description>Any of synthesis, rmclean, unet, cnn, qufit and pool; rmclean implies synthesis, and pool unet. Default: [synthesis, rmclean, unet, cnn].</description>
        <any type="variant" />
        <value type="string">synthesis,rmclean,unet,cnn</value>
      </param>
      <param type="any" name="phi_max">
        <shortdescription>Faraday depths are searched from minus to plus this</shortdescription>
        <description>Faraday depths are searched from minus to plus this (rad/m2). Default: from the band.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="any" name="phi_step">
        <shortdescription>Sampling of Faraday depth in RM-Tools and in cubes</shortdescription>
        <description>Sampling of Faraday depth in RM-Tools and in cubes (rad/m2). Default: from the band.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="any" name="threshold">
        <shortdescription>S/N below which rmclean, unet, cnn and qufit leave a pixel blank; 0 processes all. pool heeds a higher one</shortdescription>
        <description>S/N below which rmclean, unet, cnn and qufit leave a pixel blank; 0 processes all. pool heeds a higher one. Default: false-alarm rate 1e-4 a pixel.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="double" name="leakage_window">
        <shortdescription>Components nearer to RM 0 than this are taken as instrumental leakage, by unet, qufit and pool</shortdescription>
        <description>Components nearer to RM 0 than this are taken as instrumental leakage, by unet, qufit and pool (rad/m2). Default: 0.</description>
        <value type="double">0.0</value>
      </param>
      <param type="any" name="leakage_limit">
        <shortdescription>A component at RM 0 with less than this share of Stokes I may be leakage; 0 takes none for it</shortdescription>
        <description>A component at RM 0 with less than this share of Stokes I may be leakage; 0 takes none for it. Default: 0.01; 0.003 once leakage is removed; more where the field or a PolSpectra row shows more.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="any" name="galactic_rm">
        <shortdescription>The foreground: hutschenreuter, a HEALPix map, an image, an RM catalogue, a number as in 12.5 +- 3, or none</shortdescription>
        <description>The foreground: hutschenreuter, a HEALPix map, an image, an RM catalogue, a number as in 12.5 +- 3, or none (rad/m2). Default: hutschenreuter.</description>
        <any type="variant" />
        <value type="string">hutschenreuter</value>
      </param>
      <param type="any" name="redshift">
        <shortdescription>Of the source: residual RMs and dispersions are also given in its frame</shortdescription>
        <description>Of the source: residual RMs and dispersions are also given in its frame.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="double" name="clean_cutoff">
        <shortdescription>RMCLEAN stops at this many times the local noise</shortdescription>
        <description>RMCLEAN stops at this many times the local noise (sigma). Default: 3.</description>
        <value type="double">3.0</value>
      </param>
      <param type="double" name="clean_gain">
        <shortdescription>RMCLEAN loop gain</shortdescription>
        <description>RMCLEAN loop gain. Default: 0.1.</description>
        <value type="double">0.1</value>
      </param>
      <param type="int" name="clean_max_iter">
        <shortdescription>Most RMCLEAN iterations a pixel</shortdescription>
        <description>Most RMCLEAN iterations a pixel. Default: 1000.</description>
        <value type="int">1000</value>
      </param>
      <param type="any" name="qufit_models">
        <shortdescription>Terms thin, screen, slab and internal, sums of up to five such as slab+thin, or RM-Tools names such as m11</shortdescription>
        <description>Terms thin, screen, slab and internal, sums of up to five such as slab+thin, or RM-Tools names such as m11. Default: [thin, screen, slab, internal, thin+thin, screen+screen, thin+thin+thin].</description>
        <any type="variant" />
        <value type="string">thin,screen,slab,internal,thin+thin,screen+screen,thin+thin+thin</value>
      </param>
      <param type="any" name="qufit_max_width">
        <shortdescription>The top of the prior on sigma and delta</shortdescription>
        <description>The top of the prior on sigma and delta (rad/m2). Default: from the band.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="string" name="qufit_index">
        <shortdescription>tied: components follow Stokes I; free: each has its own index; auto: tied unless the data ask for another</shortdescription>
        <description>tied: components follow Stokes I; free: each has its own index; auto: tied unless the data ask for another. Default: auto.</description>
        <value type="string">auto</value>
      </param>
      <param type="any" name="qufit_samples">
        <shortdescription>Where to save posterior samples, given as plot_positions are</shortdescription>
        <description>Where to save posterior samples, given as plot_positions are. Default: nowhere.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="string" name="unet_preset">
        <shortdescription>fast, or paper: the published U-Net, trained on this observation</shortdescription>
        <description>fast, or paper: the published U-Net, trained on this observation. Default: fast.</description>
        <value type="string">fast</value>
      </param>
      <param type="int" name="unet_width" subparam="true">
        <shortdescription>Channels in the first level of the paper U-Net</shortdescription>
        <description>Channels in the first level of the paper U-Net. Default: 64.</description>
        <value type="int">64</value>
      </param>
      <param type="int" name="unet_epochs" subparam="true">
        <shortdescription>Training epochs of the paper U-Net</shortdescription>
        <description>Training epochs of the paper U-Net. Default: 100.</description>
        <value type="int">100</value>
      </param>
      <param type="int" name="unet_observed" subparam="true">
        <shortdescription>Observed spectra that train the paper U-Net</shortdescription>
        <description>Observed spectra that train the paper U-Net. Default: 80000.</description>
        <value type="int">80000</value>
      </param>
      <param type="int" name="unet_simulated" subparam="true">
        <shortdescription>Simulated spectra that train the paper U-Net</shortdescription>
        <description>Simulated spectra that train the paper U-Net. Default: 20000.</description>
        <value type="int">20000</value>
      </param>
      <param type="double" name="unet_learning_rate" subparam="true">
        <shortdescription>Initial learning rate of the paper U-Net</shortdescription>
        <description>Initial learning rate of the paper U-Net. Default: 1e-05.</description>
        <value type="double">1e-05</value>
      </param>
      <param type="string" name="cnn_preset">
        <shortdescription>fast, or paper: the published classifier, trained for this band</shortdescription>
        <description>fast, or paper: the published classifier, trained for this band. Default: fast.</description>
        <value type="string">fast</value>
      </param>
      <param type="int" name="cnn_width" subparam="true">
        <shortdescription>Filters in each branch of the paper classifier</shortdescription>
        <description>Filters in each branch of the paper classifier. Default: 64.</description>
        <value type="int">64</value>
      </param>
      <param type="int" name="cnn_epochs" subparam="true">
        <shortdescription>Training epochs of the paper classifier</shortdescription>
        <description>Training epochs of the paper classifier. Default: 100.</description>
        <value type="int">100</value>
      </param>
      <param type="int" name="cnn_training" subparam="true">
        <shortdescription>Training examples of the paper classifier</shortdescription>
        <description>Training examples of the paper classifier. Default: 100000.</description>
        <value type="int">100000</value>
      </param>
      <param type="int" name="cnn_validation" subparam="true">
        <shortdescription>Validation examples of the paper classifier</shortdescription>
        <description>Validation examples of the paper classifier. Default: 30000.</description>
        <value type="int">30000</value>
      </param>
      <param type="any" name="cnn_spectral_index">
        <shortdescription>The polarised spectral index that the fast classifier assumes: free, or a number (0 for Q/I and U/I)</shortdescription>
        <description>The polarised spectral index that the fast classifier assumes: free, or a number (0 for Q/I and U/I). Default: free.</description>
        <any type="variant" />
        <value type="string">free</value>
      </param>
      <param type="any" name="train">
        <shortdescription>Train on this observation, unless model_dir has a model for it; false uses the weights as they are</shortdescription>
        <description>Train on this observation, unless model_dir has a model for it; false uses the weights as they are. Default: true for paper, false for fast.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="string" name="model_dir">
        <shortdescription>Where trained models are kept and reused</shortdescription>
        <description>Where trained models are kept and reused. Default: models, inside out_dir.</description>
        <value type="string" />
      </param>
      <param type="string" name="out_dir">
        <shortdescription>Folder for the products</shortdescription>
        <description>Folder for the products. Default: rmdl_out.</description>
        <value type="string">rmdl_out</value>
      </param>
      <param type="string" name="prefix">
        <shortdescription>Put before the name of each product</shortdescription>
        <description>Put before the name of each product.</description>
        <value type="string" />
      </param>
      <param type="bool" name="overwrite">
        <shortdescription>Replace a finished run that had other inputs or settings</shortdescription>
        <description>Replace a finished run that had other inputs or settings. Default: false.</description>
        <value type="bool">False</value>
      </param>
      <param type="any" name="write_cubes">
        <shortdescription>Also write Faraday-depth cubes: true for all of them, or a list such as [FDF_clean_tot, unet_restored_tot]</shortdescription>
        <description>Also write Faraday-depth cubes: true for all of them, or a list such as [FDF_clean_tot, unet_restored_tot]. Default: false.</description>
        <any type="variant" />
        <value type="string">false</value>
      </param>
      <param type="bool" name="catalogue">
        <shortdescription>Write an RMTable catalogue</shortdescription>
        <description>Write an RMTable catalogue. Default: true.</description>
        <value type="bool">True</value>
      </param>
      <param type="any" name="catalogue_threshold" subparam="true">
        <shortdescription>S/N from which an island gets a row in the catalogue</shortdescription>
        <description>S/N from which an island gets a row in the catalogue. Default: 0.2 false rows a field.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="string" name="apertures">
        <shortdescription>A DS9 or CRTF region file: each gets a row in apertures.fits and a structure function. On maps, implies pool</shortdescription>
        <description>A DS9 or CRTF region file: each gets a row in apertures.fits and a structure function. On maps, implies pool.</description>
        <value type="string" />
      </param>
      <param type="bool" name="plots">
        <shortdescription>Draw figures and write the report page</shortdescription>
        <description>Draw figures and write the report page. Default: true.</description>
        <value type="bool">True</value>
      </param>
      <param type="any" name="plot_positions" subparam="true">
        <shortdescription>Where to draw spectra: each is a pixel, 120 45, an ICRS position, 90.43d -39.99d, or the name of a source</shortdescription>
        <description>Where to draw spectra: each is a pixel, 120 45, an ICRS position, 90.43d -39.99d, or the name of a source. Default: the brightest.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="string" name="device">
        <shortdescription>auto, cpu, cuda or cuda:N</shortdescription>
        <description>auto, cpu, cuda or cuda:N. Default: auto.</description>
        <value type="string">auto</value>
      </param>
      <param type="any" name="workers">
        <shortdescription>Processes on this machine</shortdescription>
        <description>Processes on this machine. Default: all cores.</description>
        <any type="variant" />
        <value type="string" />
      </param>
      <param type="string" name="memory_limit">
        <shortdescription>For arrays, on this machine or on each Dask thread; the libraries add about 400 MB a process</shortdescription>
        <description>For arrays, on this machine or on each Dask thread; the libraries add about 400 MB a process. Default: 4GB.</description>
        <value type="string">4GB</value>
      </param>
      <param type="string" name="scheduler">
        <shortdescription>A Dask scheduler address, or a YAML file with cluster_class and cluster_kwargs</shortdescription>
        <description>A Dask scheduler address, or a YAML file with cluster_class and cluster_kwargs. Default: this machine.</description>
        <value type="string" />
      </param>
      <param type="int" name="seed">
        <shortdescription>The same seed gives the same products</shortdescription>
        <description>The same seed gives the same products. Default: 0.</description>
        <value type="int">0</value>
      </param>
      <constraints>
        <when param="unet_preset">
          <equals type="string" value="fast" />
          <equals type="string" value="paper">
            <default param="unet_width">
              <value type="int">64</value>
            </default>
            <default param="unet_epochs">
              <value type="int">100</value>
            </default>
            <default param="unet_observed">
              <value type="int">80000</value>
            </default>
            <default param="unet_simulated">
              <value type="int">20000</value>
            </default>
            <default param="unet_learning_rate">
              <value type="double">1e-05</value>
            </default>
          </equals>
        </when>
        <when param="cnn_preset">
          <equals type="string" value="fast" />
          <equals type="string" value="paper">
            <default param="cnn_width">
              <value type="int">64</value>
            </default>
            <default param="cnn_epochs">
              <value type="int">100</value>
            </default>
            <default param="cnn_training">
              <value type="int">100000</value>
            </default>
            <default param="cnn_validation">
              <value type="int">30000</value>
            </default>
          </equals>
        </when>
        <when param="catalogue">
          <equals type="bool" value="False" />
          <equals type="bool" value="True">
            <default param="catalogue_threshold">
              <value type="string" />
            </default>
          </equals>
        </when>
        <when param="plots">
          <equals type="bool" value="False" />
          <equals type="bool" value="True">
            <default param="plot_positions">
              <value type="string" />
            </default>
          </equals>
        </when>
      </constraints>
    </input>
    <returns type="record" />
    <example>rmdl(stokes_q="Q.image", stokes_u="U.image", phi_max=500)</example>
  </task>
</casaxml>
