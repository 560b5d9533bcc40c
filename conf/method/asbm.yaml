# Images only: adversarial Schrödinger bridge matching, in 1 to 4 network calls.
# A null is chosen from the images, the device and time_budget. The model file records the choice.
name: asbm
family: adversarial
calls: 1  # network evaluations per sample
backward: true  # also train the backward generator, for reverse=true, in a second phase
eps: null  # variance per unit time of the Brownian bridge between calls; 5% of the pixels' variance
cost: 0.25  # weight of the squared change; more keeps outputs closer to their inputs
network: patch_unet  # or dit, unet or local; or a custom _target_, called as network(x, t, noise)
width: null
depth: 3
extractor: timm/resnet18.a1_in1k  # a timm model on the hub, or its directory; null uses pixels alone
extractor_size: null  # the side that the extractor sees
discriminator_width: null
discriminator_lr: 0.004
average_window: 0.04  # span of the weight average, as a fraction of the steps so far
augment: null  # shift and recolour what the discriminator sees; by default, above 20 epochs
flip: false  # mirror half of each batch, on the device
iterations: 1  # phases for each direction; `steps` counts per phase
steps: null
batch_size: null
lr: 0.01  # Muon's, for the generator
pairs: null  # generated at a time; 32 batches
refresh: null  # steps between generations, if calls is above 1; 128
precision: "32"  # 32 or bf16
compile: false
cuda_graphs: false
optimiser: null  # a custom optimiser's _target_, for both networks
scheduler: null  # a custom scheduler's _target_
