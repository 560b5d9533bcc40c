# The values that a neural method's null settings take. To override one, set the setting itself.
# The most specific section that applies to the data and the network comes first.

patch_network:  # patch_unet and dit, at a compute ratio of 1. A time budget scales these.
  steps: 3600
  phase_steps: 1200
  batch_size: 16
  block: 64  # Larger blocks give pairs that are hardly closer, and repeat the same partners.
  blocks: 768
  batches_of_pairs: 48  # pairs generated in each phase, in batches

ipf:  # dsb and dsbm_ipf. With more than min_iterations, each gets fewer steps and pairs.
  iterations_times_eps: 1.6  # Like Sinkhorn's algorithm, IPF needs about 1/eps iterations.
  min_iterations: 12
  max_iterations: 100
  steps: 800
  min_steps: 300
  min_pairs: 10000

low_dim:  # an mlp with SOAP, where gradient noise is the limit, so batches are large
  max_dim: 6
  steps: 1000
  phase_steps: 300
  batch_size: 2048
  lr: 0.03
  exact_block: 256  # Small blocks pair nearly as well here, at a sixth of the cost.

subspace:  # icfm in high dimension, where the signal has a low rank
  max_dim: 2048  # of the data, whose covariance is diagonalised
  min_samples_per_dim: 4
  noise_ratio: 2.0  # A signal eigenvalue is this many times the largest that noise would give.
  min_signal_fraction: 0.5  # of the total variance
  max_rank: 128
  width: 128
  steps: 2500
  batch_size: 512

high_dim:  # any other mlp without a schedule. SOAP would amplify the axes that hold only noise.
  min_dim: 129
  steps: 4000
  batch_size: 256
  max_weight_decay: 0.1

general:
  steps: 6000
  phase_steps: 1200
  min_distil_steps: 1500
  preconditioned_step_divisor: 3
  batch_size: 512
  unet_batch_size: 128
  max_batch_pixels: 1048576
  lr: 0.01
  pretrained_lr: 0.0001
  max_lr_times_width: 1.5  # At a higher rate, a few samples of a wide mlp diverge.
  max_weight_decay: 0.05
  max_iterative_weight_decay: 0.2  # Iteration compounds any overfitting.
  min_width: 64
  min_conditional_width: 128
  max_width: 512
  convolution_width: 32
  pairs: 20000
  max_pair_numel: 536870912  # 2 GB for each side
  block: 1024
  coupled_pairs: 49152  # blocks × block
  entropic_draws: 16  # partners for each sample, since a plan costs far more than a draw from it
