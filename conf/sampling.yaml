# The options of Bridge.transport, shared by `transport` and `evaluate`.
t: null  # the time to sample at; by default, the last time, or the first with reverse=true
start: null  # the time of the inputs; by default, the first time, or each row's time column
reverse: false  # transport from the target to the source
mean: false  # true returns the conditional mean in place of a draw; a number averages that many draws
underlying: false  # true returns the process Y that underlies a Bass bridge, in place of X
condition: null  # one class for all samples, or a .npy file with one for each; by default, each row's condition column
covariates: null  # a value or a list for all samples, or a .npy file with an entry for each
guidance: null  # the classifier-free guidance scale of a neural model; 1 is no guidance
sampler: null  # sde or ode; by default, the model's
solver: null  # a name, or {_target_:module.function}; by default, the model's
solver_steps: null  # for a fixed-step solver; by default, the model's
time_grid: null  # the spacing of those steps: sinusoidal, uniform, or a list of times
atol: null  # the absolute tolerance of an adaptive solver
rtol: null  # the relative tolerance of an adaptive solver
guidance_fn: null  # {_target_:module.function}, a function of (x_t, t) that is added to the drift
observed: null  # for inpainting, the known values: a list, a table file, or images
mask: null  # true, 1 or white where observed is known: a list, a table file, or images
corrector_steps: null  # the Langevin corrections after each step of inpainting
check_range: null  # false disables the warning about inputs outside the training range
