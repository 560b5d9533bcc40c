# Clean runs, which should raise no alarm, and shifted ones, which should.
name: guard
methods: [dsbm_imf]
tasks: [gaussians, normal_moons, moons_8gaussians, normal_8gaussians]
seeds: [11, 12, 13, 14, 15]
