kind: images
source: ???  # a directory, an .npz or IDX file, or noise
target: ???
source_label: null  # select the images with this label from an .npz or IDX file
target_label: null
attribute: labels  # the array that holds those labels
condition: null  # classes: directory, for each image's subdirectory, or the name of a label array
size: null  # resize whole images to this side; by default their original size, up to 64
crop: null  # alternatively, train on unscaled crops of this side, and translate in tiles
framing: auto  # whole or crops, to suit the method; centre uses, and outputs, the central square
flip: false  # true mirrors half of the training images horizontally
channels: null  # 1 or 3 converts images to grey or RGB; by default, their band count
keep_bands: true  # false converts images to grey if all are grey, and otherwise to RGB
keep_depth: true  # false truncates 16-bit inputs and outputs to their top 8 bits
holdout: 0.1  # fraction held out for evaluation, up to 1,000 images
aligned: false  # true: the sets hold ground-truth pairs in the same order, used only for metrics
paired: false  # true: train on pairs of files that have the same name
