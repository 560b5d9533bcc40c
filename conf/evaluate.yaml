defaults:
  - command
  - sampling
  - _self_

model: ???  # a run directory or a model file
source: null  # the files to evaluate on; by default, the run's held-out samples
target: null
paired: null  # whether the files hold true pairs, for PSNR and SSIM; by default, as in training
seed: 0
leave_out: null  # a snapshot time to predict from its neighbours, or all
eps_scales: [1]  # with leave_out, the multiples of the model's eps to compare, such as [1,0.3,0.1]
extractor: facebook/dinov2-small  # a transformers vision model for image metrics; null skips them
fid: true  # FID, KID, precision and recall on Inception features, if the weights are available
lpips: true  # LPIPS between input and output, if the weights are available
download_weights: false  # true downloads the weights for fid and lpips to torch's hub cache
network: null  # a custom network, with a _target_, as in training
own_codec: null  # the module:name of a custom codec, as in training
w2_rows: 2000  # the samples per set for exact W2, or W1 with leave_out; the published protocol has 10000
bits_per_dim: false  # true adds the held-out likelihood of a neural model with a standard normal source
estimator: null  # of the divergence in bits_per_dim: exact or hutchinson; by default, exact up to 16-D
probe_count: null  # the random vectors of Hutchinson's estimator
nfe_curve: false  # true adds quality against network evaluations at 1 to 32 steps; or a list of step counts
nfe_figure: null  # a PNG, SVG or PDF file for that curve
output: null  # a JSON file for the metrics
figure: null  # a PNG, SVG or PDF file for the distribution of each column
overwrite: false
key: null  # the array of an .npz file; the layer or obsm entry of an .h5ad file
header: null  # whether a text file has a header, if that is ambiguous
decimal: null  # point or comma, if the decimal separator is ambiguous
keep_summaries: null  # a possible total or mean row is an error; true keeps it, and false drops it
