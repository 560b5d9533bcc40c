# @package method
# A null is chosen from the data. The model file records the chosen value.
family: mixture
eps: null  # reference variance per unit time, in the data's units squared
beta: 100.0  # the penalty on changing the volatility; inf is the Schrödinger bridge, 0 a martingale
forward: null  # with beta=0, the forward price at each time, such as {0:100,1:103}; true takes the means
loss: dual  # dual or matching
potential: null  # mixture; or lattice, which does not blur the target at small beta
components: null
covariance: null  # full; or diagonal, in the columns or in principal or shared axes
backward: true  # also fit the reverse process, for reverse=true
steps: null
batch_size: null
lr: 0.1
optimiser: null  # a custom one, with a _target_, in place of AdamW at that learning rate
scheduler: null  # likewise

# Preparation of the samples
calibrate_marginals: null  # correct each column's marginal; null: if eps is not given and it is needed
denoising: 0.75  # the fraction of each sample's local variance that is resampled; 0 turns it off
denoising_max_dim: 3

# Model selection, where components or covariance is null
search_min_dim: 7  # below it, covariance is full and the search prefers more components
search_samples: 4000  # that each candidate is fitted to
search_margin: 0.002  # the gain that justifies a larger model, in nats per sample and dimension
overfit_weight: 0.15  # of the overfitting penalty of shrunk full matrices
max_components_low_dim: 80  # below search_min_dim
max_components_diagonal: 24
max_components_full: 256
max_matrix_elements: 120000  # in the full matrices of all components together
small_beta: 30.0  # below it, a low-dimensional fit takes the maximum number of components

# Moment matching, which initialises the potential
em_rounds: 4
em_backward_rounds: 12  # for the reverse process, which has no gradient training
em_source_step: 0.3  # the fraction of the way that the source's weights move in a round
em_target_step: 0.5  # the same for the target's
shrinkage_min_dim: 7  # from it on, the next three settings apply to full matrices
shrinkage: 0.25  # of their correlations, as a multiple of Ledoit and Wolf's intensity
whitening: 0.3  # before k-means, as a power of the covariance; 0.5 whitens completely
samples_per_dim: 20  # with fewer per component and dimension, training leaves the matrices frozen
em_frozen_rounds: 7  # in that case
em_frozen_target_step: 0.0  # Compact clusters give better samples than maximum likelihood does.
em_frozen_refinements: 3  # final Newton steps on the components' source means

# Gradient training
large_batch_max_dim: 6  # up to it, batch_size defaults to 2048

# The lattice potential, which a null `potential` selects only below small_beta
lattice_beta: 3.0  # up to this beta, a mixture always blurs the target
lattice_min_blur: 0.016  # above it, only if eps / beta exceeds this fraction of the variance
lattice_samples_per_dim: 200  # distinct target samples; with fewer, a lattice would repeat them
lattice_max_samples: 400000  # of each endpoint, that the solver summarises
lattice_line_steps: 50  # the default of `steps` if a block has one dimension
lattice_plane_steps: 30  # the same if all have two or three
