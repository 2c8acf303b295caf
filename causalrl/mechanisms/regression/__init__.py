"""The regression behind the default mechanism.

It is defined in torch, by `form`, from `terms`, a `family` and a `distribution`. That runs under
Pyro's handlers, under gradients and with a neural basis. Elsewhere the loops in `kernels` give the
same numbers (`compiled`) and their derivatives (`slopes`, `likelihood`, `estimating`). Both read
the linear predictors as the lookups that `predictor` lays out. While terms are being chosen they
change too often for that, so `gauss_newton` works on `design` matrices.
"""
