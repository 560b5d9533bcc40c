# Curved and rotated 2-D distributions, with default settings.
name: shapes
tasks: [normal_circles, normal_s_curve, normal_pinwheel, moons_s_curve, pinwheel_circles,
  s_curve_swiss_roll]
methods: [light_sbb]
seeds: [21]
shared: null  # keywords of fit for every method, such as {steps:500}
