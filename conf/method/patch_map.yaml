# Images only: style transfer or restoration, trained on patches and applied at any image size.
name: patch_map
family: patch
patch: 16  # side of a training patch, in pixels
width: 32
depth: 3  # The receptive field extends depth + 6 pixels to each side.
cost: 0.3  # unpaired: weight of the transport cost; more keeps outputs closer to their inputs
edge_weight: 2.0  # unpaired: weight, within that cost, of the input edges that an output loses
zoom: false  # unpaired icons: a scale factor, or match for the target's size; 1 only clears the border
average_window: 0.05  # span of the weight average, as a fraction of the steps so far
steps: 4000
batch_size: 8
lr: 0.002
optimiser: null  # a custom optimiser's _target_; by default SOAP
scheduler: null  # a custom scheduler's _target_
