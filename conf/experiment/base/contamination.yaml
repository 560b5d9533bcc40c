# @package experiment
defaults: [exact, _self_]
models: [quantile]
figure: densities
