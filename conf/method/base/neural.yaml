# @package method
# A null is chosen from the data, by the rules in conf/tuning/neural.yaml. The model file records it.
family: neural

# Parts. Each takes a name, a mapping such as {name: logit_normal, std: 0.5}, or a _target_.
path: linear  # linear, cosine, variance_preserving, gaussian_source, brownian or ornstein_uhlenbeck
coupling: independent  # independent, exact or entropic
time_sampler: null  # uniform, logit_normal, arcsine or power; by default, uniform
loss_weight: uniform  # uniform, velocity or min_snr
loss_whitening: 0.0  # for images: weight each patch's error by the covariance to minus this power
antithetic: true  # on a stochastic path, use each pair twice, with the noise z and -z
loss: flow  # flow, flow_and_score, drift, reversal, endpoint or mean_flow; it takes no mapping
prediction: velocity  # the network's output: velocity, endpoint or noise

# Network
network: mlp  # mlp, local, unet, patch_unet or dit; a diffusers U-Net's directory or hub name; or a _target_
width: null
depth: 3
subspace_dim: null  # principal components that an mlp's hidden layers see in icfm; 0 for all coordinates
patch: null  # train on square patches of this side, with network=local
one_network: true  # the network takes the condition as an input; false fits a bridge for each class
label_dropout: null  # the fraction of samples that train without their condition, for guidance

# Training
steps: null  # optimiser steps, in each phase of an iterative method
batch_size: null
lr: null  # the peak learning rate
precondition: null  # false for AdamW, true for SOAP, or muon
weight_decay: null
clip: null  # the maximum gradient norm
ema: 0.99  # the decay of the weight average, which is what samples
optimiser: null  # a custom optimiser with a _target_
scheduler: null  # a custom learning-rate scheduler with a _target_
precision: "32"  # 32 or bf16
compile: false  # torch.compile for the whole step, and for sampling during training
cuda_graphs: false  # replay each step as CUDA graphs
flip: false  # mirror half of each batch of images, on the device

# Sampling
solver: null  # heun for an SDE; for an ODE, adams with fewer_steps, and otherwise midpoint
solver_steps: null  # 32
fewer_steps: null  # use only as many steps as the drift needs; true if solver and solver_steps are null
step_calibration:  # the accuracy that fewer_steps must reach
  tolerance: 0.03  # an ODE's root-mean-square error, for data of unit variance
  low_dim_tolerance: 0.005
  max_low_dim: 6
  min_ode_steps: 10
  steps_per_rate: 2.0  # an SDE's steps for each unit of its drift's fastest rate
  min_sde_steps: 10
calls: null  # after training, distil a sampler that takes this many network calls, such as 4
distil_steps: null  # for each direction: a quarter of steps, and at least 1500, or 500 with SOAP
