# A Schrödinger–Bass bridge for each step of a time series, for fit_series and data=series.
# A null is chosen from the data. The model file records the chosen value.
name: series
family: series
beta: 100.0  # the penalty on changing the volatility within a step, from 0 to inf
eps: 1.0  # the reference variance of one step, as a multiple of each channel's residual variance
window: null  # the training length; by default, the paths' length, or max_window for long series
logarithm: null  # whether to model logarithms; by default, of each strictly positive channel
lags: null  # the latest values that the network sees, besides moving averages of the whole past
factors: 2  # the principal components whose variance depends on the past
components: 6  # of the mixture of each step
width: 48
steps: null  # 30 passes over the training steps, from 300 to 1200
batch_size: null  # 512, or fewer above 10 channels
lr: 0.01
weight_decay: 0.05
clip: 1.0  # the maximum gradient norm
ema: 0.98  # the decay of the weight average
holdout: 0.1  # the fraction of the steps on which the best weight average is selected
optimiser: null  # a custom one, with a _target_, in place of AdamW at that learning rate
scheduler: null  # likewise

max_window: 256
max_lags: 64
min_lag_coefficient: 0.05  # a lag is included up to the last autoregressive coefficient above this
max_overlap: 8  # the number of windows that contain each step
max_feature_elements: 33554432  # held in memory; beyond it, the training steps are subsampled
