"""The mathematics: tensors in, tensors out. Time runs over [0, 1], against dX = √ε dW."""
