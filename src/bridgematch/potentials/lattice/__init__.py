"""The Schrödinger–Bass bridge at small β, and its limit at β = 0, the Bass martingale.

Write u_t = β v_t, and ψ_t(y) = v_t(y) + |y|²/2. The Bass map is X_t = ∇ψ_t(Y_t), and

    v_t(y) = (ε/β) log E exp(β v_1(y + √(ε (1 − t)) Z) / ε),     or E v_1(…) at β = 0.

A soft maximum of convex functions is convex, so every Bass map is invertible if ψ_1 is strictly
convex. ∇ψ_1 must jump wherever the target has a gap, which no closed form for v_t allows. This
package therefore parameterises ψ_1 directly, and computes the expectation by quadrature on a
lattice. Points are rows, (n, d), in float64.
"""
