defaults:
  - command
  - sampling
  - _self_

model: ???  # a run directory or a model file
input: ???  # a file, a directory of images, or noise
output: ???
overwrite: false
seed: null  # by default, a random seed
samples: 1  # the draws for each image; with input=noise, the total, by default one for each given condition or observation
length: null  # for a time-series model, the steps of each path; an input file is their history
shape: null  # with input=noise, the shape of one sample, if a custom network accepts another
batch_size: 64  # the number of images that are read and transported together
label: null  # use only the images with this label, of an .npz or IDX file
attribute: labels  # the array that holds those labels
network: null  # a custom network, with a _target_, as in training
own_codec: null  # the module:name of a custom codec, as in training
key: null  # the array of an .npz file; the layer or obsm entry of an .h5ad file
header: null  # whether a text file has a header, if that is ambiguous
decimal: null  # point or comma, if the decimal separator is ambiguous
keep_summaries: null  # a possible total or mean row is an error; true keeps it, and false drops it
